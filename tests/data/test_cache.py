import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from ct_ich_layout import write_ct_ich
from data.builders import SCANS, build_config
from PIL import Image
from training.tiny import build_pixels, build_view

from fedmaf_flwr.data.cache import ScanCache, evict_withdrawn_scans, retain_scans
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.cohort_reader import read_cohort
from fedmaf_flwr.scans.cohort import Cohort


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_ct_ich(tmp_path_factory.mktemp("ct-ich"))


@pytest.fixture(scope="module")
def cohort(data_directory):
    return read_cohort(data_directory, build_config())


@pytest.fixture
def cache(tmp_path):
    return ScanCache(tmp_path / "cache", build_view())


def cache_scans(cache, scans):
    """Add random pixels for `scans`, and a features file beside each."""
    loaders = {scan.id: lambda: build_pixels(0, 3) for scan in scans}
    cache.add_scans(Cohort("", tuple(scans), loaders), scans)
    for scan in scans:
        cache.get_path(scan).with_suffix(".features-v1-float32-0123").touch()


def list_cached_digests(cache):
    return sorted({path.name.partition(".")[0] for path in cache.directory.glob("v*/*")})


@pytest.mark.parametrize("size", [32, 64, 96])
def test_load_pixels_matches_pillow_resize(cohort, data_directory, tmp_path, size):
    cache, scan = ScanCache(tmp_path / "cache", build_view(size)), cohort.scans[0]
    cache.add_scans(cohort, [scan])
    pixels = cache.load_pixels(scan)
    assert pixels["windows"].dtype == torch.uint8
    assert pixels["masks"].shape == (6, size, size)
    for channel, window in enumerate(["brain", "bone"]):
        with Image.open(data_directory / f"Patients_CT/049/{window}/3.jpg") as image:
            expected = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR), int)
        assert np.abs(pixels["windows"][2, channel].numpy() - expected).max() <= 1
    has_mask = pixels["masks"].flatten(1).amax(1).tolist()
    assert has_mask == [scan_slice.has_mask for scan_slice in scan.slices]


def test_add_scans_decodes_only_requested_scans_once(cohort, cache):
    cache.add_scans(cohort, cohort.scans[:3])
    assert [cache.has_scan(scan) for scan in cohort.scans] == [True] * 3 + [False] * 9
    without_loaders = replace(cohort, loaders={})
    cache.add_scans(without_loaders, [scan.drop_metadata() for scan in cohort.scans[:3]])
    for settings in (build_view(96), build_view(second_window="blood")):
        assert not ScanCache(cache.directory, settings).has_scan(cohort.scans[0])
    assert cache.get_path(cohort.scans[0]).parent.stat().st_mode & 0o077 == 0


def test_add_scans_changed_image_is_decoded_again(cohort, cache, data_directory, tmp_path):
    cache.add_scans(cohort, cohort.scans[:1])
    copy = shutil.copytree(data_directory, tmp_path / "copy")
    Image.new("L", (64, 64), 200).save(copy / "Patients_CT/049/bone/1.jpg")
    changed = read_cohort(copy, build_config())
    cache.add_scans(changed, changed.scans[:1])
    assert cache.load_pixels(changed.scans[0])["windows"][0, 1].unique().tolist() == [200]


@pytest.mark.parametrize("length", [0, 20, -1])
def test_add_scans_truncated_entry_is_rewritten(cohort, cache, length):
    cache.add_scans(cohort, cohort.scans[:1])
    content = (path := cache.get_path(cohort.scans[0])).read_bytes()
    path.write_bytes(content[:length])
    cache.add_scans(cohort, cohort.scans[:1])
    assert path.read_bytes() == content


def test_add_scans_corrupt_image_raises_naming_image(cache, data_directory, tmp_path):
    copy = shutil.copytree(data_directory, tmp_path / "copy")
    cohort = read_cohort(copy, build_config())
    (copy / "Patients_CT/050/bone/4.jpg").write_text("no image")
    with pytest.raises(InputError, match=r"^Scan 050: .*'050/bone/4\.jpg'"):
        cache.add_scans(cohort, cohort.scans[:2])
    assert not cache.has_scan(cohort.scans[1])


def test_add_scans_unwritable_directory_raises_naming_setting(cohort, cache):
    cache.directory.write_text("not a directory")
    with pytest.raises(InputError, match="cache_dir=DIR"):
        cache.add_scans(cohort, cohort.scans[:1])


def test_retain_scans_deletes_other_entries_of_every_preprocessing(cache):
    cache_scans(cache, SCANS[:3])
    cache_scans(ScanCache(cache.directory, build_view(96)), SCANS[:2])
    (cache.get_path(SCANS[0]).parent / ".002.safetensors.0a1b2c3d.partial").touch()
    (notes := cache.directory / "notes.txt").touch()
    assert retain_scans(cache.directory, [SCANS[0], SCANS[2]]) == 5
    assert list_cached_digests(cache) == ["001", "003"]
    assert notes.exists()


@pytest.fixture
def north(tmp_path):
    (directory := tmp_path / "north").mkdir()
    return directory


@pytest.fixture
def south(tmp_path):
    (directory := tmp_path / "south").mkdir()
    return directory


def test_evict_withdrawn_scans_deletes_only_scans_no_data_set_has(cache, north, south):
    cache_scans(cache, SCANS[:5])
    evict_withdrawn_scans(cache.directory, {north: SCANS[:3], south: SCANS[2:4]}, None)
    assert list_cached_digests(cache) == ["001", "002", "003", "004", "005"]
    assert evict_withdrawn_scans(cache.directory, {north: SCANS[:1]}, None) == 2
    assert list_cached_digests(cache) == ["001", "003", "004", "005"]


def test_evict_withdrawn_scans_other_label_sheet_is_no_withdrawal(cache, north):
    cache_scans(cache, SCANS[:3])
    evict_withdrawn_scans(cache.directory, {north: SCANS[:3]}, None)
    evict_withdrawn_scans(cache.directory, {north: SCANS[:2]}, north / "subset.csv")
    assert list_cached_digests(cache) == ["001", "002", "003"]
    evict_withdrawn_scans(cache.directory, {north: SCANS[1:3]}, None)
    assert list_cached_digests(cache) == ["002", "003"]


def test_evict_withdrawn_scans_moved_data_set_keeps_its_remaining_scans(cache, north, tmp_path):
    cache_scans(cache, SCANS[:3])
    evict_withdrawn_scans(cache.directory, {north: SCANS[:3]}, None)
    moved = north.rename(tmp_path / "moved")
    evict_withdrawn_scans(cache.directory, {moved: SCANS[:2]}, None)
    assert list_cached_digests(cache) == ["001", "002"]
    assert len(list(cache.directory.glob("sources/*"))) == 1
