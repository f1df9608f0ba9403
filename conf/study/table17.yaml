title: "Table 17: paired tests"
layout: tests
rows_from: [table7]
columns: [auroc, dice]
