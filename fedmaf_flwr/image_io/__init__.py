"""Readers of DICOM, NIfTI, 2D images, masks and label sheets. Start at `cohort_reader`."""
