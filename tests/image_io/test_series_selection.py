from dataclasses import replace

import numpy as np
import pytest
from hospital_files import write_dicom, write_multiframe
from reader_helpers import make_small_scan

from fedmaf_flwr.image_io.discovery import find_scans
from fedmaf_flwr.scans.windows import apply_windows

# The preferred series has steps further from 5 mm, so it never wins a tie.
PREFERRED = make_small_scan(range(-60, 61, 20))
ALTERNATIVE = make_small_scan(range(-60, 61, 15))


def make_chest():
    """Return soft tissue with a spine and no skull."""
    chest = np.where(ALTERNATIVE.hounsfield > -500, 50, -1000).astype(np.int16)
    chest[:, 20:23, 15:18] = 700
    return replace(ALTERNATIVE, hounsfield=chest)


def assert_selects_series_7(directory, reason):
    discovered = find_scans(directory)
    (source,) = discovered.sources
    (exclusion,) = discovered.excluded
    assert source.description.startswith("series 7")
    assert source.description.endswith(", 7 slices 20.0 mm apart")
    assert source.get_warnings() == []
    assert exclusion.item.startswith("P1, series 1")
    assert reason in exclusion.reason
    return exclusion


@pytest.mark.parametrize(
    ("tags", "scan", "reason"),
    [
        ({"ConvolutionKernel": "BONEPLUS"}, ALTERNATIVE, "bone kernel"),
        ({"ConvolutionKernel": ["Hr64h", "3"]}, ALTERNATIVE, "bone kernel"),
        ({"SeriesDescription": "Knochen"}, ALTERNATIVE, "bone kernel"),
        ({"ContrastBolusAgent": "Iohexol"}, ALTERNATIVE, "contrast"),
        ({"ContrastBolusAgent": "", "ContrastBolusVolume": 80}, ALTERNATIVE, "contrast"),
        ({"ContrastBolusRoute": "IV"}, ALTERNATIVE, "contrast"),
        *(
            ({"SeriesDescription": description}, ALTERNATIVE, "contrast")
            for description in ("HEAD W CONTRAST", "Kopf_KM", "Cranio con mdc", "Crane avec inj")
        ),
        ({}, make_small_scan(range(0, 30, 5)), "far less of the head"),
        ({"ImageType": ["DERIVED", "SECONDARY", "MPR"]}, ALTERNATIVE, "reformat"),
        ({}, make_small_scan(range(-60, 61, 30)), "further from 5 mm"),
        ({}, make_chest(), "shows no cranium"),
        ({"BodyPartExamined": "CSPINE"}, make_chest(), "not of the head"),
    ],
)
def test_select_series_prefers_plain_axial_head(tmp_path, tags, scan, reason):
    write_dicom(tmp_path, scan, series=1, **tags)
    write_dicom(tmp_path, PREFERRED, series=7)
    assert assert_selects_series_7(tmp_path, reason).slices == len(scan.hounsfield)


@pytest.mark.parametrize(
    "description",
    [
        *("Non-contrast", "Head w/out contrast", "HEAD WO IV CONTRAST", "Crane sans contraste"),
        *("CRANEO SIN CONTRASTE", "Cranio sem contraste", "Kopf ohne KM", "Encefalo senza mdc"),
        *("Crane sans injection", "Head_non_enhanced", "Hoofd zonder contrast"),
    ],
)
def test_select_series_negated_contrast_is_not_contrast(tmp_path, description):
    write_dicom(tmp_path, ALTERNATIVE, series=1, ConvolutionKernel="H70h")
    write_dicom(tmp_path, PREFERRED, series=7, SeriesDescription=description)
    assert_selects_series_7(tmp_path, "bone kernel")


@pytest.mark.parametrize(
    ("groups", "reason"),
    [
        ({"CTReconstruction": {"ConvolutionKernel": "BONE"}}, "bone kernel"),
        ({"ContrastBolusUsage": {"ContrastBolusAgentAdministered": "YES"}}, "contrast"),
    ],
)
def test_select_series_reads_functional_groups(tmp_path, groups, reason):
    write_multiframe(tmp_path / "first", ALTERNATIVE, series=1, **groups)
    write_multiframe(tmp_path / "second", PREFERRED, series=7)
    assert_selects_series_7(tmp_path, reason)


@pytest.mark.parametrize("overlap_count", [0, 1])
def test_select_series_joins_base_and_vertex(tmp_path, overlap_count):
    base = make_small_scan(range(-60, -19, 10))
    vertex = make_small_scan(range(-5 - 20 * overlap_count, 76, 20))
    write_dicom(tmp_path, base, series=3)
    write_dicom(tmp_path, vertex, series=2)
    discovered = find_scans(tmp_path)
    (source,) = discovered.sources
    expected = np.concatenate([base.hounsfield, vertex.hounsfield[overlap_count:]])
    assert np.array_equal(source.load_pixels().windows, apply_windows(expected))
    assert sum(exclusion.slices for exclusion in discovered.excluded) == overlap_count


@pytest.mark.parametrize(
    ("vertex_start", "tags"), [(-10, {"ContrastBolusAgent": "Iohexol"}), (10, {})]
)
def test_select_series_different_or_distant_parts_are_not_joined(tmp_path, vertex_start, tags):
    write_dicom(tmp_path, make_small_scan(range(-60, -19, 10)), series=1)
    write_dicom(tmp_path, make_small_scan(range(vertex_start, 61, 10)), series=2, **tags)
    assert [exclusion.kind for exclusion in find_scans(tmp_path).excluded] == ["series"]
