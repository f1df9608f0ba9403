# @package _global_
# Protects a patient with all their scans. Few patients can train only a small head, so it overrides the recipe.
privacy:
  unit: patient
  epsilon: 8.0
  sigma: null
  delta: 1.0e-5
  sample_rate: 0.5
  steps: 10
  clip: 0.3
  accountant: pld
  tuned_parameters: all

architecture: head
rounds: 10
patience: null
train:
  epochs: 1
  optimiser: sgd
  learning_rate: 0.6
  weight_decay: 0.0
  focal_gamma: 0.0
  metadata_dropout: 0.0
