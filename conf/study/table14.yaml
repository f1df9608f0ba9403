title: "Table 14: differential privacy for each slice"
rows:
  No privacy: {strategy: fedmaf, privacy: none}
  ε = 8: {<<: &private {strategy: fedmaf, privacy: slice, train.negative_share: 1}, privacy.epsilon: 8}
  ε = 4: {<<: *private, privacy.epsilon: 4}
  ε = 2: {<<: *private, privacy.epsilon: 2}
  σ = 1.2: {<<: *private, privacy.sigma: 1.2}
  ε = 1: {<<: *private, privacy.epsilon: 1}
columns: [auroc, average_precision, sigma, epsilon, patient_epsilon]
