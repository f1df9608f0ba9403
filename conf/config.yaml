# Every default, once. docs/configuration.md explains each key.
defaults:
  - _self_
  - strategy: fedmaf
  - recipe: transfer
  - privacy: none

# Data
labels: null
label_source: mask
mask_values: []
slice_thickness: null
split:
  seed: 0
  file: null
  folds: null
  fold: 0
partition:
  file: null
sites: 4
alpha: 0.5
only_site: null
holdout_site: null
missing_metadata: []
metadata_fill: learned
without: []
cache_dir: null
phantom:
  patients: 82
  slices: 12
  size: 128
  seed: 0
attack:
  type: none
  sites: []
  scale: 10.0

# Network
backbone: efficientnet_b0.ra_in1k
initial_model: null

# Rounds
seed: 0
site_fraction: 1.0
quorum: 0.5
secure_aggregation: false  # `fedmaf hub run` defaults to true.
site_timeout: 14400
train:
  earlier_decay_rounds: []

# Results
target_sensitivity: 0.85
score_test: true
bootstrap_draws: 2000
tracking: none

# Machines
device: auto
precision: auto
threads: null
ray:
  address: null
  gpus: null
