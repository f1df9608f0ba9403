import numpy as np
import pytest
from hospital_files import make_ellipsoid_scan, write_windowed_image
from PIL import Image
from reader_helpers import find_shared_data, get_slice_labels, make_small_scan, read_data

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.discovery import find_scans
from fedmaf_flwr.scans.windows import apply_windows

HEAD = make_small_scan([-50, -20, 10])
WINDOW_COLUMNS = "window_level,window_width"
RAMP = np.arange(-100, 200, dtype=np.int16)[None].repeat(4, axis=0)


def write_scan(directory, names=("1", "2", "10"), scan=HEAD, suffix=".png"):
    for name, plane in zip(names, scan.hounsfield, strict=True):
        write_windowed_image(directory / f"{name}{suffix}", plane)


def compute_expected_windows(hounsfield, low, high):
    clipped = np.select([hounsfield <= low, hounsfield >= high], [-1000, 1000], hounsfield)
    return apply_windows(clipped.astype(np.int16))


@pytest.mark.parametrize(("level", "width"), [(40, 80), (30, 80), (40, 120), (50, 150)])
def test_image_cohort_recovers_hounsfield_and_marks_clipped_values(tmp_path, level, width):
    write_windowed_image(tmp_path / "a.png", RAMP, level, width)
    cohort = read_data(tmp_path, f"file,any,{WINDOW_COLUMNS}\na.png,0,{level},{width}")
    pixels, hu_range = cohort.loaders["a"](), (level - width / 2, level + width / 2)
    assert np.array_equal(pixels.windows, compute_expected_windows(RAMP[None], *hu_range))


def test_image_cohort_one_slice_in_different_windows_gives_identical_pixels(tmp_path):
    rows = [f"file,any,{WINDOW_COLUMNS}"]
    for level, width in [(40, 80), (30, 80), (35, 100), (40, 150)]:
        write_windowed_image(tmp_path / f"{level}_{width}.png", RAMP, level, width)
        rows.append(f"{level}_{width}.png,0,{level},{width}")
    cohort = read_data(tmp_path, "\n".join(rows))
    assert "0 to 70 HU" in cohort.notes[0]
    assert len(cohort.loaders) == 4
    for load_pixels in cohort.loaders.values():
        assert np.array_equal(load_pixels().windows, compute_expected_windows(RAMP[None], 0, 70))


@pytest.mark.parametrize(("level", "width"), [(30, 80), (36, 80), (40, 80), (48, 150)])
def test_image_cohort_unknown_level_is_estimated(tmp_path, level, width):
    hounsfield = make_ellipsoid_scan([10]).hounsfield + np.int16(2)  # The brain is 32 HU.
    write_windowed_image(tmp_path / "a.png", hounsfield[0], level, width)
    cohort = read_data(tmp_path, f"file,any,{WINDOW_COLUMNS}\na.png,1,,{width}")
    expected = compute_expected_windows(hounsfield, *((0, 70) if width == 80 else (-25, 105)))
    assert np.array_equal(cohort.loaders["a"]().windows, expected)
    assert any("No window_level for a.png" in note for note in cohort.notes)


def test_image_cohort_unknown_width_uses_most_frequent_width(tmp_path):
    write_scan(tmp_path, "abc")
    sheet = f"file,any,{WINDOW_COLUMNS}\na.png,0,40,80\nb.png,0,40,80\nc.png,1,40,"
    cohort = read_data(tmp_path, sheet)
    expected = compute_expected_windows(HEAD.hounsfield[2:], 0, 80)
    assert np.array_equal(cohort.loaders["c"]().windows, expected)
    assert "most frequent width, 80" in cohort.notes[0]


@pytest.mark.parametrize(
    "sheet",
    [
        f"file,patient,slice,any,{WINDOW_COLUMNS}\n"
        + "007/3.png,007,3,1,40,80\n007/1.png,007,1,0,40,80\n007/2.png,007,2,0,40,80",
        "File name;Patient;Slice;ICH;Window Center;Window Width\n"
        + ".\\007\\1.png;007;0;no;40,0;80\n.\\007\\2.png;007;1;no;40;80\n3.png;007;2;yes;40;80",
        f"patient,slice,label,{WINDOW_COLUMNS}\n7,1,0,40,80\n7,2,0,40,80\n7,3,1,40,80",
        "patient,slice,label\n7,1,0\n7,2,0\n7,3,1",
    ],
    ids=["by file", "windows paths", "by directory", "window for all"],
)
def test_image_cohort_slice_sheets_give_ordered_scan(tmp_path, sheet):
    write_scan(tmp_path / "007", "123")
    if "indow" not in sheet:
        (tmp_path / "window.csv").write_text(f"{WINDOW_COLUMNS}\n40,80\n")
    cohort = read_data(tmp_path, sheet)
    assert get_slice_labels(cohort) == {"007": [False, False, True]}
    assert not cohort.excluded
    expected = compute_expected_windows(HEAD.hounsfield, 0, 80)
    assert np.array_equal(cohort.loaders["007"]().windows, expected)


def test_image_cohort_same_file_names_in_two_scans_are_kept_apart(tmp_path):
    write_scan(tmp_path / "a", "123")
    write_scan(tmp_path / "b", "123", make_small_scan([-50, -20, 10], seed=1))
    rows = [
        f"{number}.png,{patient},{number},{int(patient == 'b')},40,80"
        for patient in "ab"
        for number in "123"
    ]
    cohort = read_data(tmp_path, "\n".join([f"file,patient,slice,any,{WINDOW_COLUMNS}", *rows]))
    assert get_slice_labels(cohort) == {"a": [False] * 3, "b": [True] * 3}


@pytest.mark.parametrize(("column", "suffix"), [("file", ".jpg"), ("image", ""), ("scan", "")])
def test_image_cohort_without_slice_column_gives_single_slices(tmp_path, column, suffix):
    write_scan(tmp_path / "images", "123", suffix=".jpg")
    sheet = f"{column},patient,any,{WINDOW_COLUMNS}\n1{suffix},A,0,40,80\n3{suffix},A,1,40,80"
    cohort = read_data(tmp_path, sheet)
    assert get_slice_labels(cohort) == {"images/1": [False], "images/3": [True]}
    assert {scan.patient for scan in cohort.scans} == {"A"}
    assert [exclusion.item for exclusion in cohort.excluded] == ["images/2.jpg"]
    assert not cohort.warnings


def test_image_cohort_blank_slices_are_kept_as_separate_patients(tmp_path):
    for name in "ab":
        write_windowed_image(tmp_path / f"{name}.png", np.full((32, 32), -1000))
    cohort = read_data(tmp_path, f"file,any,{WINDOW_COLUMNS}\na.png,0,,80\nb.png,0,,")
    assert [scan.patient for scan in cohort.scans] == ["a", "b"]


@pytest.mark.parametrize("subpath", ["a", "a/2.png"])
def test_image_cohort_part_is_read_with_windows_of_enclosing_sheet(tmp_path, subpath):
    write_scan(tmp_path / "a", "123")
    rows = [f"a/{number}.png,{number},40,80" for number in "123"]
    (tmp_path / "labels.csv").write_text(
        "\n".join([f"file,slice,{WINDOW_COLUMNS}", *rows, "b/1.png,1,30,80"])
    )
    (source,) = find_scans(tmp_path / subpath).sources
    hounsfield = HEAD.hounsfield if subpath == "a" else HEAD.hounsfield[1:2]
    assert np.array_equal(source.load_pixels().windows, compute_expected_windows(hounsfield, 0, 70))


def test_image_cohort_digest_depends_on_window(tmp_path):
    write_scan(tmp_path / "a")
    digests = set()
    for level in (40, 35):
        (tmp_path / "window.csv").write_text(f"{WINDOW_COLUMNS}\n{level},80\n")
        digests.add(read_data(tmp_path).scans[0].digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("sheet", "reason"),
    [
        ("file,any\na.png,1", "CT window is unknown"),
        (f"file,any,{WINDOW_COLUMNS}\na.png,1,600,2800", "not a brain window"),
        (f"file,any,{WINDOW_COLUMNS}\na.png,1,32,8", "not a brain window"),
        (f"file,any,{WINDOW_COLUMNS}\na.png,1,40,0", "not a brain window"),
    ],
)
def test_image_cohort_unusable_window_is_excluded(tmp_path, sheet, reason):
    write_windowed_image(tmp_path / "a.png", HEAD.hounsfield[0])
    cohort = read_data(tmp_path, sheet)
    assert not cohort.scans
    assert reason in cohort.excluded[0].reason


def test_image_cohort_malformed_window_is_rejected_with_line(tmp_path):
    write_windowed_image(tmp_path / "a.png", HEAD.hounsfield[0])
    with pytest.raises(InputError, match="line 2: window_width is 'brain'"):
        read_data(tmp_path, f"file,any,{WINDOW_COLUMNS}\na.png,1,40,brain")


def flip_checksum_bit(path):
    content = bytearray(path.read_bytes())
    content[-13] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("corrupt_file", "reason"),
    [
        (flip_checksum_bit, "checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "cannot be decoded"),
        (lambda path: Image.new("1", (5000, 5000)).save(path), "over 4,096 pixels"),
        (lambda path: Image.new("I;16", (32, 32)).save(path), "16 bits"),
    ],
)
def test_image_cohort_invalid_image_is_excluded(tmp_path, corrupt_file, reason):
    corrupt_file(write_windowed_image(tmp_path / "a.png", HEAD.hounsfield[0]))
    (exclusion,) = read_data(tmp_path, f"file,any,{WINDOW_COLUMNS}\na.png,1,40,80").excluded
    assert reason in exclusion.reason


@pytest.mark.parametrize(
    ("name", "scan_count", "slice_count", "hu_range"),
    [("rsna-slices", 2993, 2993, (0, 70)), ("shenyang", 32, 910, (0, 80))],
)
def test_image_cohort_real_data_is_discovered(name, scan_count, slice_count, hu_range):
    discovered = find_scans(find_shared_data(name))
    assert not discovered.excluded
    assert len(discovered.sources) == scan_count
    assert sum(len(source.slice_numbers) for source in discovered.sources) == slice_count
    assert {source.known_hu_range for source in discovered.sources} == {hu_range}
