"""DICOM headers, pixel data and slice geometry."""

import shutil
import zlib

import numpy as np
import pydicom
import pytest
from hospital_files import write_dicom, write_multiframe
from pydicom import uid
from reader_helpers import find_shared_data, make_small_scan, read_data

from fedmaf_flwr.image_io.dicom import files, pixel_data
from fedmaf_flwr.image_io.discovery import find_scans
from fedmaf_flwr.image_io.source import InvalidScanError
from fedmaf_flwr.scans.windows import apply_windows

HEAD = make_small_scan()
SLICE_COUNT = len(HEAD.hounsfield)


def edit_files(paths, edit_dataset, **save_options):
    for path in paths:
        dataset = pydicom.dcmread(path)
        edit_dataset(dataset)
        dataset.save_as(path, **save_options)


def assert_reads_head(directory):
    discovered = find_scans(directory)
    assert not discovered.excluded
    (source,) = discovered.sources
    pixels = source.load_pixels()
    assert np.array_equal(pixels.windows, apply_windows(HEAD.hounsfield))
    assert source.get_incomplete_reason(pixels) == ""
    return source


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"Modality": "MR"}, "modality is MR"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "RescaleIntercept": None}, "screenshot"),
        ({"ImageType": ["DERIVED", "SECONDARY", "CBF"]}, "derived map"),
        ({"RescaleType": "MGML"}, "not HU"),
        ({"RescaleType": "HU_MOD"}, "not HU"),
        ({"RescaleIntercept": 0}, "not a head CT in Hounsfield units"),
        ({"ImagePositionPatient": None}, "no ImagePositionPatient"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "sagittal or coronal"),
        ({"ImagePositionPatient": [0, 0, 0]}, "different images of one position"),
        ({"PixelSpacing": [0, 0]}, "impossible"),
        ({"ImagePositionPatient": lambda i: [0, 0, 5 * i + 20_000 * (i == 8)]}, "20,005 mm apart"),
        ({"ImagePositionPatient": lambda i: [20_000 * (i == 4), 0, 5 * i]}, "20,000 mm apart"),
        ({"ImagePositionPatient": lambda i: [0, 0, 290 * i]}, "2,320 mm long"),
    ],
)
def test_dicom_unusable_series_is_excluded_with_reason(tmp_path, tags, reason):
    write_dicom(tmp_path, HEAD, **tags)
    cohort = read_data(tmp_path)
    (exclusion,) = cohort.excluded
    assert not cohort.scans
    assert exclusion.kind == "scan"
    assert exclusion.slices == SLICE_COUNT
    assert reason in exclusion.reason


@pytest.mark.parametrize(
    "tags",
    [
        {"SeriesInstanceUID": lambda _: uid.generate_uid()},
        {"StudyInstanceUID": lambda _: uid.generate_uid()},
        {
            "StudyInstanceUID": lambda _: uid.generate_uid(),
            "SeriesInstanceUID": lambda _: uid.generate_uid(),
            "SeriesNumber": lambda index: index,
            "FrameOfReferenceUID": None,
        },
        {"StudyInstanceUID": ""},
        {"Modality": ""},
        {"StudyInstanceUID": None, "SeriesInstanceUID": None},
        {"SOPClassUID": "2.25.1234"},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"BodyPartExamined": "CSPINE"},
        {"RescaleType": "Houndsfield Unit"},
        {"RescaleType": "H.U."},
        {"ImageOrientationPatient": lambda index: [1, 0, 0, 0, 1, index % 2 * 2e-5]},
    ],
    ids=lambda tags: "+".join(tags),
)
def test_dicom_irregular_header_reads_complete_head(tmp_path, tags):
    write_dicom(tmp_path, HEAD, **tags)
    assert_reads_head(tmp_path)


def test_dicom_decimal_commas_are_parsed(tmp_path):
    for path in write_dicom(tmp_path, HEAD, SliceThickness="15.25", PixelSpacing=["6.125"] * 2):
        content = path.read_bytes().replace(b"15.25", b"15,25").replace(b"6.125", b"6,125")
        path.write_bytes(content)
    frame = assert_reads_head(tmp_path).frames[0]
    assert frame.thickness == 15.25
    assert frame.spacing == (6.125, 6.125)


@pytest.mark.parametrize("implicit_vr", [True, False])
def test_dicom_without_preamble_and_file_meta_is_read(tmp_path, implicit_vr):
    def strip_file_meta(dataset):
        dataset.preamble = None
        del dataset.file_meta

    edit_files(write_dicom(tmp_path, HEAD), strip_file_meta, implicit_vr=implicit_vr)
    assert_reads_head(tmp_path)


def set_deflated_syntax(dataset):
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian


def test_dicom_deflated_is_read(tmp_path):
    edit_files(write_dicom(tmp_path, HEAD), set_deflated_syntax)
    assert_reads_head(tmp_path)


def test_dicom_deflate_bomb_is_excluded(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_FILE_BYTES", 10**6)
    (path,) = write_dicom(tmp_path, make_small_scan([0]))
    edit_files([path], set_deflated_syntax)
    meta_end = 144 + pydicom.dcmread(path).file_meta.FileMetaInformationGroupLength
    path.write_bytes(path.read_bytes()[:meta_end] + zlib.compress(bytes(2 * 10**6), wbits=-15))
    assert "decompresses to over" in find_scans(tmp_path).excluded[0].reason


@pytest.mark.parametrize("bits", [12, 16])
def test_dicom_signed_values_declared_unsigned_are_unwrapped(tmp_path, bits):
    def wrap_values(dataset):
        stored = (dataset.pixel_array.astype(int) - 1024) % 2**bits
        dataset.set_pixel_data(stored.astype(np.uint16), "MONOCHROME2", bits)
        dataset.RescaleIntercept = 0

    edit_files(write_dicom(tmp_path, HEAD), wrap_values)
    assert_reads_head(tmp_path)


@pytest.mark.parametrize(("values", "limit"), [([3000] * 3, None), ([2990, 2995, 3000], 4000)])
def test_dicom_padding_becomes_air(tmp_path, values, limit):
    scan = make_small_scan()
    scan.hounsfield[:, :3, :3] = values
    write_dicom(tmp_path, scan, PixelPaddingValue=4024, PixelPaddingRangeLimit=limit)
    assert_reads_head(tmp_path)


def test_dicom_negative_padding_declared_unsigned_becomes_air(tmp_path):
    scan = make_small_scan()
    scan.hounsfield[:, :3, :3] = 0

    def pad_corner(dataset):
        stored = dataset.pixel_array.copy()
        stored[:3, :3] = 2**16 - 2000
        dataset.PixelData = stored.tobytes()

    edit_files(write_dicom(tmp_path, scan), pad_corner)
    assert_reads_head(tmp_path)


@pytest.mark.parametrize("size", [(60_000, 60_000), (1, 4097)])
def test_dicom_oversized_image_is_excluded_from_header(tmp_path, size):
    edit_files(
        write_dicom(tmp_path, HEAD),
        lambda dataset: dataset.update({"Rows": size[0], "Columns": size[1]}),
    )
    assert "the limits are" in find_scans(tmp_path).excluded[0].reason


def test_dicom_deeply_nested_sequences_are_excluded(tmp_path):
    (path,) = write_dicom(tmp_path, make_small_scan([0]))
    meta_end = 144 + pydicom.dcmread(path).file_meta.FileMetaInformationGroupLength
    open_item = b"\x08\x00\x15\x11SQ\0\0\xff\xff\xff\xff" + b"\xfe\xff\x00\xe0\xff\xff\xff\xff"
    path.write_bytes(path.read_bytes()[:meta_end] + open_item * 5000)
    assert "damaged" in find_scans(tmp_path).excluded[0].reason


def test_dicom_truncated_pixel_data_rejects_scan(tmp_path):
    path = write_dicom(tmp_path, HEAD)[4]
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InvalidScanError, match=f"{path.name}' is truncated"):
        find_scans(tmp_path).sources[0].load_pixels()


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content[:-300] + bytes(40) + content[-260:],
        lambda content: content.replace(b"\xff\xc4", b"\xff\xd4"),
    ],
    ids=["entropy-coded data", "marker that aborts GDCM"],
)
def test_dicom_corrupt_lossless_jpeg_rejects_scan(tmp_path, capfd, corrupt_content):
    path = write_dicom(tmp_path, HEAD, syntax="JPEGLosslessProcess14_1")[4]
    assert_reads_head(tmp_path)
    path.write_bytes(corrupt_content(path.read_bytes()))
    with pytest.raises(InvalidScanError, match=f"{path.name}' is truncated, corrupt"):
        find_scans(tmp_path).sources[0].load_pixels()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless"]
)
def test_dicom_codestream_larger_than_header_is_not_decoded(tmp_path, syntax, monkeypatch):
    paths = write_dicom(tmp_path, HEAD, syntax=syntax)
    assert_reads_head(tmp_path)
    edit_files(paths, lambda dataset: dataset.update({"Rows": 16, "Columns": 16}))
    monkeypatch.setattr(pixel_data, "pixel_array", lambda *_, **__: pytest.fail("decoded"))
    with pytest.raises(InvalidScanError, match="corrupt"):
        find_scans(tmp_path).sources[0].load_pixels()


@pytest.mark.parametrize("byte_count", [0, 100, 140, 400, 620, 760])
def test_dicom_truncated_header_marks_scan_incomplete(tmp_path, byte_count):
    path = write_dicom(tmp_path, HEAD)[-1]
    path.write_bytes(path.read_bytes()[:byte_count])
    discovered = find_scans(tmp_path)
    (source,) = discovered.sources
    assert len(source.frames) == SLICE_COUNT - 1
    assert len(discovered.excluded) == 1
    assert path.name in source.get_incomplete_reason(source.load_pixels())


def test_dicom_multiframe_truncated_anywhere_in_header_is_excluded(tmp_path):
    (path,) = write_multiframe(tmp_path / "all", HEAD)
    content = path.read_bytes()
    for byte_count in range(0, 2000, 37):
        path.write_bytes(content[:byte_count])
        cohort = read_data(tmp_path)
        assert not cohort.scans, byte_count
        assert cohort.excluded[-1].kind == "scan", byte_count


@pytest.mark.parametrize(
    ("heights", "expected"),
    [
        ([0, 5, 10, 15, 25, 30, 35], [4]),
        ([0, 5, 10, 15, 30, 45, 50, 55, 60], [4, 5]),
        ([0, 5, 10, 11, 15, 16, 20, 21, 26, 31], []),
        ([0, 2.5, 5, 7.5, 12.5, 17.5, 22.5], []),
    ],
    ids=["one gap", "two gaps", "overlapping blocks", "two thicknesses"],
)
def test_dicom_gap_warnings_name_missing_slices_only(tmp_path, heights, expected):
    write_dicom(tmp_path, make_small_scan(heights), SliceThickness=5)
    warnings = find_scans(tmp_path).sources[0].missing_slice_warnings
    assert [warning.partition(":")[0] for warning in warnings] == [
        f"A slice may be missing above slice {number}" for number in expected
    ]


def test_dicom_repeated_position_keeps_later_image(tmp_path):
    write_dicom(tmp_path / "a", HEAD, numbers=range(2, SLICE_COUNT + 2))
    (repeated,) = write_dicom(tmp_path / "b", make_small_scan([0], seed=1), numbers=[1])
    cohort = read_data(tmp_path)
    assert np.array_equal(cohort.loaders["P1"]().windows, apply_windows(HEAD.hounsfield))
    assert [exclusion.item for exclusion in cohort.excluded] == [f"b/{repeated.name}"]
    assert "imaged twice" in cohort.warnings[0]


def test_dicom_second_copy_of_export_changes_nothing(tmp_path):
    write_dicom(tmp_path / "a", HEAD)
    expected = read_data(tmp_path).scans
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    cohort = read_data(tmp_path)
    assert cohort.scans == expected
    assert len(cohort.excluded) == SLICE_COUNT


@pytest.mark.parametrize(
    ("tags", "age", "sex"),
    [
        ({"PatientAge": "007M", "PatientSex": "F"}, 7 / 12, 0),
        ({"PatientAge": "045Y", "PatientSex": "O"}, 45, None),
        ({"PatientBirthDate": "19600102", "PatientSex": "M"}, 59, 1),
        ({"PatientBirthDate": "19000101", "PatientAge": "000Y"}, None, None),
    ],
)
def test_dicom_age_and_sex_are_read_from_header(tmp_path, tags, age, sex):
    write_dicom(tmp_path, make_small_scan([0]), **tags)
    (scan,) = read_data(tmp_path).scans
    assert scan.age == age
    assert scan.sex == sex


@pytest.mark.parametrize(("last_age", "expected"), [(100, [None] * 5), (40, [100] * 4 + [40])])
def test_dicom_age_shared_by_all_patients_is_dropped(tmp_path, last_age, expected):
    for index, age in enumerate([100] * 4 + [last_age]):
        scan = make_small_scan([0], seed=index)
        write_dicom(tmp_path / str(index), scan, f"P{index}", PatientAge=f"{age:03}Y")
    assert [scan.age for scan in read_data(tmp_path).scans] == expected


@pytest.mark.parametrize(
    ("birth_date", "sex", "patient_count"),
    [("19780911", "F", 2), ("19410203", "M", 2), ("19410720", "F", 1), ("", "", 1)],
)
def test_dicom_shared_patient_id_is_split_by_demographics(tmp_path, birth_date, sex, patient_count):
    write_dicom(tmp_path / "a", HEAD, PatientBirthDate="19410203", PatientSex="F")
    other = make_small_scan(seed=1)
    write_dicom(
        tmp_path / "b", other, "P1", "20210101", PatientBirthDate=birth_date, PatientSex=sex
    )
    assert len({scan.patient for scan in read_data(tmp_path).scans}) == patient_count


def test_dicom_single_slices_of_separate_studies_stay_separate(tmp_path):
    for series, height in enumerate((0, 30)):
        write_dicom(tmp_path, make_small_scan([height]), "P1", str(series), series, StudyDate=None)
    assert [source.id for source in find_scans(tmp_path).sources] == ["P1/1", "P1/2"]


def test_dicom_real_tilted_series_is_read():
    directory = find_shared_data("tilted-head")
    (source,) = find_scans(directory).sources
    pixels = source.load_pixels()
    assert source.description == "series 2, 28 slices 1.1 to 7.0 mm apart, tilted 18.5°"
    assert list(source.file_slice_numbers) == list(range(1, 29))
    assert source.get_warnings() == []
    assert source.get_incomplete_reason(pixels) == ""
    expected = apply_windows(pydicom.dcmread(directory / "15.dcm").pixel_array[None])
    assert np.array_equal(pixels.windows[14], expected[0])
