_target_: strategies.fedatt.FedAtt
step: 1.0
