_target_: strategies.scaffold.Scaffold
