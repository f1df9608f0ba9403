"""Shortcuts for the tests of the readers."""

from pathlib import Path

import pytest
from hospital_files import make_ellipsoid_scan

from fedmaf_flwr.config.schema import LabelSettings
from fedmaf_flwr.image_io.cohort_reader import read_directory

_SHARED_DATA_DIRECTORIES = [parent / "shared/data" for parent in Path(__file__).parents[2:4]]


def find_shared_data(name):
    """Return the directory of the real data set `name`, or skip the test if it is absent."""
    for directory in _SHARED_DATA_DIRECTORIES:
        if (directory / name).is_dir():
            return directory / name
    pytest.skip(f"../shared/data/{name} does not exist")


def read_data(root, sheet=None, *, labels=None, label_source="mask", mask_values=()):
    """Read `root` as `fedmaf check` does, after writing any `sheet` text to its labels.csv.

    `labels`, `label_source` and `mask_values` are the settings of the same names.
    """
    if sheet is not None:
        (root / "labels.csv").write_text(sheet, encoding="utf-8")
    settings = LabelSettings(labels=labels, label_source=label_source, mask_values=mask_values)
    return read_directory(root, settings, allow_unlabelled=True)[1]


def make_small_scan(heights=range(-60, 61, 15), seed=0):
    """Return a 32 × 32 ellipsoid head at `heights`, with noise from `seed`."""
    return make_ellipsoid_scan(heights, shape=(32, 32), pixel=(6, 6), seed=seed)


def get_slice_labels(cohort):
    """Return the slice labels of each scan in `cohort`, by scan id."""
    return {scan.id: [scan_slice.label for scan_slice in scan.slices] for scan in cohort.scans}
