defaults:
  - fedmaf
  - _self_

_target_: strategies.fedmaf_divergence.FedMAFDivergence
