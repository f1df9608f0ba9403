title: "Table 11: sites with no metadata"
settings: {use_metadata: true}
rows:
  All have it: {strategy: fedmaf}
  1 site, zero-fill: {missing_metadata: [0], strategy: fedavg, metadata_fill: zeros}
  1 site, branch-wise: {missing_metadata: [0], strategy: fedmaf}
  2 sites, zero-fill: {missing_metadata: [0, 1], strategy: fedavg, metadata_fill: zeros}
  2 sites, branch-wise: {missing_metadata: [0, 1], strategy: fedmaf}
  3 sites, zero-fill: {missing_metadata: [0, 1, 2], strategy: fedavg, metadata_fill: zeros}
  3 sites, branch-wise: {missing_metadata: [0, 1, 2], strategy: fedmaf}
against:
  1 site, branch-wise: 1 site, zero-fill
  2 sites, branch-wise: 2 sites, zero-fill
  3 sites, branch-wise: 3 sites, zero-fill
