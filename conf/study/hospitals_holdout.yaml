title: Each hospital held out, on all of its patients
settings: {recipe: transfer}
seeds: [0, 1, 2]
by_site: true
rows:
  FedMAF without the site: {strategy: fedmaf, holdout_site: each}
columns: [auroc, sensitivity, specificity, patient_auroc, patient_sensitivity, patient_specificity, subtype_f1, dice]
