"""Inputs and readers that the prediction tests share."""

import pandas as pd
from hospital_files import make_ellipsoid_scan


def make_head(heights=(-70, -35, 0, 35, 70), **options):
    """Return a small scan, which covers the whole head by default."""
    return make_ellipsoid_scan(heights, **{"shape": (64, 64), "pixel": (3.5, 3.5)} | options)


def read_csv(path):
    return pd.read_csv(path, dtype={"scan": str, "patient": str})


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}
