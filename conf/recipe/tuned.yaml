# @package _global_
# The paper's network, tuned for unseen patients. docs/results.md has its measurements.
defaults:
  - paper
  - _self_

image_size: 160
frame: head
second_window: blood
rounds: 30
keep: last
patience: null
target_sensitivity: 0.85
use_metadata: false
train:
  batch_size: 8
  learning_rate: 1.5e-3
  focal_gamma: 0.0
  attention_weight: 0.3
  negative_share: 0.25
  decoder_boost: 2.0
  outline_boost: 20.0
  warmup_rounds: 2
  decay_rounds: auto
augment:
  degrees: 25.0
  intensity: 0.05
  scale: 0.15
  shift: 0.06
  paint: 0.4
scoring:
  smoothing: 1.5
  outline_at: 0.1
