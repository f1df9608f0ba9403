# @package _global_
# Small and quick, from random weights: the default when there is no --data.
defaults:
  - paper
  - _self_

image_size: 64
pretrained: false
rounds: 30
target_sensitivity: 0.85
train:
  learning_rate: 1.0e-3
