title: "Table 7: aggregation"
rows_from: [core]
rows:
  Parameter divergence: {strategy: fedmaf_divergence}
  FedAtt: {strategy: fedatt}
  FoolsGold: {strategy: foolsgold}
