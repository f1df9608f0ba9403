_target_: strategies.fedavg.FedAvg
