title: Paired tests at each hospital
settings: {recipe: transfer}
seeds: [0, 1, 2]
by_site: true
layout: tests
rows:
  Training alone: {strategy: centralized, only_site: each}
  FedAvg: {strategy: fedavg}
  FedMAF: {strategy: fedmaf}
  Centralised: {strategy: centralized}
  FedMAF without the site: {strategy: fedmaf, holdout_site: each}
  FedBN: {strategy: fedbn}
  Ditto: {strategy: ditto}
  MOON: {strategy: moon}
  FedAMP: {strategy: fedamp}
against:
  FedMAF: [Training alone, FedAvg, Centralised, FedMAF without the site]
  FedBN: FedAvg
  Ditto: FedAvg
  MOON: FedAvg
  FedAMP: FedAvg
columns: [auroc]
