_target_: strategies.fedamp.FedAMP
step: 0.5
sigma: null
mu: 0.1
