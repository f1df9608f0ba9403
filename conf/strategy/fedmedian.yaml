_target_: strategies.flower_adapter.FlowerAdapter
flower_class: flwr.serverapp.strategy.FedMedian
