title: "Table 13: the divergence weight β"
rows:
  β = 1: {strategy: fedmaf, strategy.beta: 1}
  β = 0: {strategy: fedmaf, strategy.beta: 0}
  β = 0.5: {strategy: fedmaf, strategy.beta: 0.5}
  β = 2: {strategy: fedmaf, strategy.beta: 2}
  β = 5: {strategy: fedmaf, strategy.beta: 5}
columns: [auroc, average_precision, weight]
