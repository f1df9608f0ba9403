# @package _global_
# For hospitals that the model never saw. docs/results.md has its measurements.
defaults:
  - tuned
  - _self_

image_size: 192
frame: bounded_head
second_window: adaptive
slice_thickness: 5.0
rounds: 40
train:
  batch_size: 16
  negative_share: 0.35
augment:
  intensity: 0.0
  paint: 0.5
  lesion_model: subtyped
  scanner: 1.0
scoring:
  reference_slices: 36
