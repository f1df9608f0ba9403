_target_: strategies.ditto.Ditto
mu: 0.1
