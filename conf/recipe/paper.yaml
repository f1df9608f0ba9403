# @package _global_
# The paper's training. docs/method.md says which values it fixes and which we chose.
architecture: full
image_size: 256
frame: release
second_window: bone
pretrained: true
rounds: 100
keep: best
patience: 15
target_sensitivity: null
subtype_loss: positive
dropout: 0.1
use_metadata: true
train:
  epochs: 1
  batch_size: 16
  optimiser: adamw
  learning_rate: 1.0e-4
  weight_decay: 0.01
  focal_gamma: 2.0
  alignment_weight: 0.1
  attention_weight: 0.0
  metadata_dropout: 0.1
  negative_share: 1.0
  decoder_boost: 1.0
  outline_boost: 1.0
  warmup_rounds: 0
  decay_rounds: null
augment:
  flip: true
  degrees: 10.0
  intensity: 0.1
  scale: 0.0
  shift: 0.0
  paint: 0.0
  lesion_model: basic
  scanner: 0.0
scoring:
  smoothing: 0.0
  outline_at: 0.5
  reference_slices: null
