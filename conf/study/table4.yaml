title: "Table 4: the sites' training data"
layout: partition
rows:
  FedMAF: {strategy: fedmaf}
