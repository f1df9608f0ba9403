_target_: strategies.fedmaf.FedMAF
beta: 1.0
floor: 0.5
weight_image_branch: false
