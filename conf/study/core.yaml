title: The main methods, and each site alone
rows:
  FedMAF: {strategy: fedmaf}
  FedAvg: {strategy: fedavg}
  FedProx: {strategy: fedprox}
  SCAFFOLD: {strategy: scaffold}
  Centralised: {strategy: centralized}
  Local only: {strategy: centralized, only_site: each}
