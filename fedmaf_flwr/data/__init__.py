"""From a cohort to training batches: split, partition, preprocessing, cache and augmentation."""
