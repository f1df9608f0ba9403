title: "Table 9: each subtype, on slices that have a haemorrhage"
layout: subtypes
rows:
  FedMAF: {strategy: fedmaf}
  FedAvg: {strategy: fedavg}
  Centralised: {strategy: centralized}
