title: "Table 15: communication"
rows:
  FedMAF: {strategy: fedmaf}
  FedAvg: {strategy: fedavg}
  FedProx: {strategy: fedprox}
  SCAFFOLD: {strategy: scaffold}
columns: [megabytes_down, megabytes_up, rounds, gigabytes]
