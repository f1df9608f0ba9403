# @package _global_
# The paper's DP-SGD, on the entire network. It protects one slice, not a patient.
privacy:
  unit: slice
  epsilon: null
  sigma: 1.2
  delta: 1.0e-5
  sample_rate: 0.01
  steps: 10
  clip: 1.0
  accountant: rdp
  tuned_parameters: all

frame: field
