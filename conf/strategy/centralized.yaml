_target_: strategies.centralized.Centralized
