title: Every table of the paper
studies:
  [table3, table4, table6, table7, table8, table9, table10, table11, table12, table13, table14,
   table15, table16, table17]
