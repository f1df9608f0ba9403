import os
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from ct_ich_layout import write_ct_ich
from hospital_files import write_dicom, write_nifti, write_windowed_image
from reader_helpers import make_small_scan

from fedmaf_flwr.config.schema import LabelSettings
from fedmaf_flwr.image_io import scan_index
from fedmaf_flwr.image_io.cohort_reader import read_directory
from fedmaf_flwr.image_io.scan_index import open_scan_index
from fedmaf_flwr.scans.cohort import describe_cohort

SETTINGS = LabelSettings(labels=None, label_source="mask", mask_values=())
HEAD = make_small_scan([0, 15])
RESOLUTION_SECONDS = 0.02


def write_mixed_formats(root):
    write_dicom(root / "dicom", HEAD, PatientAge="045Y")
    write_nifti(root / "a.nii", make_small_scan([0, 15], seed=1))
    write_nifti(root / "a_mask.nii", HEAD, HEAD.mask)
    write_windowed_image(root / "b.png", make_small_scan([0], seed=2).hounsfield[0])
    (root / "window.csv").write_text("window_level,window_width\n40,80\n")
    (root / "labels.csv").write_text("scan,label\nP1,0\na,1\nb,0\n")
    return root


@pytest.fixture
def read_indexed(tmp_path, monkeypatch):
    monkeypatch.setattr(scan_index, "_TIMESTAMP_RESOLUTION_NS", 0)

    def read_cohort(data_path):
        time.sleep(RESOLUTION_SECONDS)  # So that a later edit has a later timestamp.
        with open_scan_index(tmp_path / "cache", data_path) as index:
            return read_directory(data_path, SETTINGS, index=index)[1]

    return read_cohort


def assert_matches_unindexed_read(cohort, data_path):
    _, expected = read_directory(data_path, SETTINGS)
    assert cohort.scans
    assert describe_cohort(cohort) == describe_cohort(expected)
    assert cohort.warnings == expected.warnings
    assert cohort.signatures == expected.signatures


def count_entries(cache_directory):
    (path,) = cache_directory.glob("index/*.sqlite")
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT count(*) FROM entries").fetchone()[0]


@pytest.mark.parametrize(
    "write_data", [write_mixed_formats, lambda root: write_ct_ich(root, patients=2)]
)
def test_scan_index_unchanged_files_are_not_decoded(read_indexed, tmp_path, write_data):
    data_path = write_data(tmp_path / "data")
    read_indexed(data_path)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("dicom.files.pydicom.dcmread", "nifti._read_stored_values"):
            patch.setattr(f"fedmaf_flwr.image_io.{name}", None)
        for name in ("_decode_png", "_decode_jpeg"):
            patch.setattr(f"fedmaf_flwr.image_io.raster.{name}", None)
        cohort = read_indexed(data_path)
    assert_matches_unindexed_read(cohort, data_path)


@pytest.mark.parametrize("pattern", ["dicom/*", "a.nii", "a_mask.nii", "window.csv"])
def test_scan_index_edit_with_same_size_and_mtime_is_detected(read_indexed, tmp_path, pattern):
    data_path = write_mixed_formats(tmp_path / "data")
    original_scans = read_indexed(data_path).scans
    path = next(data_path.glob(pattern))
    status, content = path.stat(), bytearray(path.read_bytes())
    content[-2 if pattern == "window.csv" else -1] ^= 2
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    cohort = read_indexed(data_path)
    assert cohort.scans != original_scans
    assert_matches_unindexed_read(cohort, data_path)


def test_scan_index_recently_changed_files_are_not_stored(read_indexed, tmp_path, monkeypatch):
    monkeypatch.setattr(scan_index, "_TIMESTAMP_RESOLUTION_NS", 10**12)
    read_indexed(write_mixed_formats(tmp_path / "data"))
    assert count_entries(tmp_path / "cache") == 0


def test_scan_index_is_private_and_erases_removed_data(read_indexed, tmp_path):
    data_path, cache_directory = write_mixed_formats(tmp_path / "data"), tmp_path / "cache"
    read_indexed(data_path)
    assert count_entries(cache_directory) == 5  # Two headers and three scans.
    assert (cache_directory / "index").stat().st_mode & 0o077 == 0
    shutil.rmtree(data_path / "dicom")
    read_indexed(data_path)
    assert count_entries(cache_directory) == 2
    read_indexed(data_path.rename(tmp_path / "moved"))
    assert len(list(cache_directory.glob("index/*.sqlite"))) == 1


def test_scan_index_damaged_file_is_rebuilt(read_indexed, tmp_path):
    data_path = write_mixed_formats(tmp_path / "data")
    read_indexed(data_path)
    next(tmp_path.glob("cache/index/*.sqlite")).write_bytes(b"damaged" * 1000)
    for _ in range(2):
        assert_matches_unindexed_read(read_indexed(data_path), data_path)
    assert count_entries(tmp_path / "cache") == 5


def test_scan_index_unwritable_cache_is_ignored(read_indexed, tmp_path):
    (tmp_path / "cache").write_text("not a directory")
    data_path = write_mixed_formats(tmp_path / "data")
    assert_matches_unindexed_read(read_indexed(data_path), data_path)
