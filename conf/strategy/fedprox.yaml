_target_: strategies.fedprox.FedProx
mu: 0.01
