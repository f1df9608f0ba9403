title: "Table 16: segmentation"
rows_from: [core]
columns: [dice, pooled_dice]
