title: One configuration, over seeds and folds
rows:
  As given: {}
columns: [auroc, average_precision, sensitivity, specificity, patient_auroc, subtype_f1, dice, pooled_dice]
