_target_: strategies.fedbn.FedBN
# If false, BatchNorm layers never leave a site, and the global model keeps their initial values.
share_normalization: true
