title: "Table 8: the endpoints"
rows_from: [core]
columns: [auroc, accuracy, f1, subtype_f1, six_f1, patient_auroc, patient_sensitivity, dice]
