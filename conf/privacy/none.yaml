unit: none
