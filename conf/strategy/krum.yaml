_target_: strategies.flower_adapter.FlowerAdapter
flower_class: flwr.serverapp.strategy.Krum
num_malicious_nodes: 1
