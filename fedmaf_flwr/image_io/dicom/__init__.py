"""DICOM exports: headers, grouping into studies, series selection, pixel data and SEG masks."""
