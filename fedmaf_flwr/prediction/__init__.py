"""A saved model applied to scans: prediction, evaluation, calibration, export, a DICOM node."""
