_target_: strategies.fedadam.FedAdam
learning_rate: 3.0e-3
beta1: 0.9
beta2: 0.99
tau: 1.0e-3
