_target_: strategies.flower_adapter.FlowerAdapter
flower_class: flwr.serverapp.strategy.FedYogi
eta: 3.0e-3
beta_1: 0.9
beta_2: 0.99
tau: 1.0e-3
