title: "Table 12: client accuracy by heterogeneity (Dirichlet α)"
rows:
  FedMAF, α = 0.5: {strategy: fedmaf, alpha: 0.5}
  FedAvg, α = 0.5: {strategy: fedavg, alpha: 0.5}
  FedMAF, α = 0.1: {strategy: fedmaf, alpha: 0.1}
  FedAvg, α = 0.1: {strategy: fedavg, alpha: 0.1}
  FedMAF, α = 1: {strategy: fedmaf, alpha: 1}
  FedAvg, α = 1: {strategy: fedavg, alpha: 1}
columns: [auroc, client_accuracy]
against:
  FedMAF, α = 0.5: FedAvg, α = 0.5
  FedMAF, α = 0.1: FedAvg, α = 0.1
  FedMAF, α = 1: FedAvg, α = 1
