title: Aggregation rules with a malicious site
settings: {recipe: transfer, sites: 5, attack.sites: [0]}
seeds: [0, 1, 2]
rows:
  FedAvg, no attack: {strategy: fedavg, attack.type: none, attack.sites: []}
  FedMAF, no attack: {strategy: fedmaf, attack.type: none, attack.sites: []}
  Trimmed mean, no attack: {strategy: trimmed_mean, attack.type: none, attack.sites: []}
  Median, no attack: {strategy: fedmedian, attack.type: none, attack.sites: []}
  Krum, no attack: {strategy: krum, attack.type: none, attack.sites: []}
  FedAvg, label flip: {strategy: fedavg, attack.type: label_flip}
  FedMAF, label flip: {strategy: fedmaf, attack.type: label_flip}
  Trimmed mean, label flip: {strategy: trimmed_mean, attack.type: label_flip}
  Median, label flip: {strategy: fedmedian, attack.type: label_flip}
  Krum, label flip: {strategy: krum, attack.type: label_flip}
  FedAvg, sign flip: {strategy: fedavg, attack.type: sign_flip}
  FedMAF, sign flip: {strategy: fedmaf, attack.type: sign_flip}
  Trimmed mean, sign flip: {strategy: trimmed_mean, attack.type: sign_flip}
  Median, sign flip: {strategy: fedmedian, attack.type: sign_flip}
  Krum, sign flip: {strategy: krum, attack.type: sign_flip}
  FedAvg, noise: {strategy: fedavg, attack.type: noise}
  FedMAF, noise: {strategy: fedmaf, attack.type: noise}
  Trimmed mean, noise: {strategy: trimmed_mean, attack.type: noise}
  Median, noise: {strategy: fedmedian, attack.type: noise}
  Krum, noise: {strategy: krum, attack.type: noise}
# FedAvg under attack against itself without one, and each other rule against FedAvg.
against:
  FedMAF, no attack: FedAvg, no attack
  Trimmed mean, no attack: FedAvg, no attack
  Median, no attack: FedAvg, no attack
  Krum, no attack: FedAvg, no attack
  FedAvg, label flip: FedAvg, no attack
  FedMAF, label flip: FedAvg, label flip
  Trimmed mean, label flip: FedAvg, label flip
  Median, label flip: FedAvg, label flip
  Krum, label flip: FedAvg, label flip
  FedAvg, sign flip: FedAvg, no attack
  FedMAF, sign flip: FedAvg, sign flip
  Trimmed mean, sign flip: FedAvg, sign flip
  Median, sign flip: FedAvg, sign flip
  Krum, sign flip: FedAvg, sign flip
  FedAvg, noise: FedAvg, no attack
  FedMAF, noise: FedAvg, noise
  Trimmed mean, noise: FedAvg, noise
  Median, noise: FedAvg, noise
  Krum, noise: FedAvg, noise
columns: [auroc, average_precision, patient_auroc, dice]
