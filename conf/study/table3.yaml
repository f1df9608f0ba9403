title: "Table 3: the split"
layout: split
rows:
  FedMAF: {strategy: fedmaf}
