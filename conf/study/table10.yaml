title: "Table 10: ablations"
settings: {use_metadata: true, train.focal_gamma: 2}  # Otherwise some rows would ablate nothing.
rows:
  FedMAF: {strategy: fedmaf}
  Without the Transformer: {strategy: fedmaf, without: transformer}
  Without pass 1: {strategy: fedmaf, without: pass1}
  Without pass 2: {strategy: fedmaf, without: pass2}
  Without alignment: {strategy: fedmaf, train.alignment_weight: 0}
  Without segmentation: {strategy: fedmaf, without: segmentation}
  Without focal loss: {strategy: fedmaf, train.focal_gamma: 0}
