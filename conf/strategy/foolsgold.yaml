_target_: strategies.foolsgold.FoolsGold
