title: "Table 6: inputs"
rows:
  Image and metadata: {strategy: fedmaf, use_metadata: true}
  Image only: {strategy: fedmaf, use_metadata: false}
  Metadata only: {strategy: fedmaf, use_metadata: true, without: image}
  Plain concatenation: {strategy: fedmaf, use_metadata: true, without: [pass1, pass2]}
  Brain window only: {strategy: fedmaf, use_metadata: true, without: bone_window}
