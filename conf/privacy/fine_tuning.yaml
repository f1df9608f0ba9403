# @package _global_
# What privacy=patient becomes with an initial_model of the full network.
defaults:
  - patient
  - _self_

privacy:
  tuned_parameters: classifier

train:
  # With 55 patients at 4 sites, a whole run's noise has a standard deviation of 0.014 per weight.
  learning_rate: 0.02
