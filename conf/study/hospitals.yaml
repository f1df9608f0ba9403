title: Each hospital, with and without federation
settings: {recipe: transfer}
seeds: [0, 1, 2]
by_site: true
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
columns: [auroc, sensitivity, specificity, patient_auroc, subtype_f1, dice]
studies: [hospitals_tests, hospitals_holdout]
