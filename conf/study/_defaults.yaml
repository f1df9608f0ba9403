# The defaults of every study. Its own file, and then the overrides in the command, take precedence.
settings:
  recipe: paper
seeds: [0, 1, 2, 3, 4]
columns: [auroc, average_precision, sensitivity, specificity, subtype_f1, dice]
