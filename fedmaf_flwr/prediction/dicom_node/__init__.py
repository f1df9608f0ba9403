"""`fedmaf serve`: a DICOM node that answers each head CT study with a SEG and an SR."""
