_target_: strategies.trimmed_mean.TrimmedMean
trim: 1
