from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from fedmaf_flwr.config.schema import PhantomSettings
from fedmaf_flwr.phantom import Subject, render_head, sample_subjects
from fedmaf_flwr.phantom.cohort import generate_phantom_cohort
from fedmaf_flwr.scans.subtypes import SUBTYPES

ADULT = Subject(id="001", age=60.0, male=True, scanner=0, subtypes=(), seed=0)
MIDDLE_INDEX = 4


def render_adult(*, slices=9, size=128, **changes):
    return render_head(replace(ADULT, **changes), slices=slices, size=size)


def mask_cranial_cavity(image):
    bone = image > 300
    return ndimage.binary_fill_holes(bone) & ~bone


def render_middle_slice(subtype, seed):
    """Return the image, the blood, each pixel's depth under the skull and the pixel size."""
    head = render_adult(subtypes=(subtype,), seed=seed)
    image, pixel_mm = head.hounsfield[MIDDLE_INDEX], head.spacing[1]
    depth_mm = ndimage.distance_transform_edt(mask_cranial_cavity(image)) * pixel_mm
    return image, head.lesion_codes[MIDDLE_INDEX] == 1 + SUBTYPES.index(subtype), depth_mm, pixel_mm


def measure_widths_mm(head):
    return (head.hounsfield > -500).any(axis=1).sum(axis=1) * head.spacing[2]


@pytest.fixture(scope="module")
def heads():
    return [
        (subject, render_head(subject, slices=12, size=64))
        for subject in sample_subjects(40, seed=0)
    ]


@pytest.fixture(params=range(2))
def seed(request):
    return request.param


def test_sample_subjects_is_deterministic_and_extensible(seed):
    subjects = sample_subjects(20, seed=seed)
    assert subjects == sample_subjects(82, seed=seed)[:20]
    assert subjects != sample_subjects(20, seed=seed + 1)
    assert [subject.id for subject in subjects[:2]] == ["001", "002"]


@pytest.mark.parametrize(("count", "min_count"), [(20, 1), (82, 8)])
def test_sample_subjects_balances_subtypes(count, min_count, seed):
    subjects = sample_subjects(count, seed=seed)
    subtype_counts = Counter(name for subject in subjects for name in subject.subtypes)
    assert min(subtype_counts[name] for name in SUBTYPES) >= min_count
    assert {len(subject.subtypes) for subject in subjects} == {0, 1, 2}


def test_sample_subjects_metadata_is_independent_of_label(seed):
    subjects = sample_subjects(80, seed=seed)
    cases, controls = (
        [subject for subject in subjects if bool(subject.subtypes) is is_positive]
        for is_positive in (True, False)
    )
    assert [subject.scanner for subject in subjects] == [0, 1, 2, 3] * 20
    assert sorted((subject.scanner, subject.male) for subject in cases) == sorted(
        (subject.scanner, subject.male) for subject in controls
    )
    assert (
        abs(
            np.mean([subject.age for subject in cases])
            - np.mean([subject.age for subject in controls])
        )
        < 2
    )


def test_render_head_is_deterministic():
    first, second = render_adult(subtypes=("epidural",)), render_adult(subtypes=("epidural",))
    assert first.hounsfield.dtype == np.int16
    assert first.lesion_codes.dtype == np.uint8
    assert first.hounsfield.shape == first.lesion_codes.shape == (9, 128, 128)
    assert np.array_equal(first.hounsfield, second.hounsfield)
    assert np.array_equal(first.lesion_codes, second.lesion_codes)
    assert not np.array_equal(
        first.lesion_codes, render_adult(subtypes=("epidural",), seed=1).lesion_codes
    )


def test_render_head_resolution_does_not_change_anatomy():
    coarse = render_adult(subtypes=("subdural", "subarachnoid"), slices=4, size=64)
    fine = render_adult(subtypes=("subdural", "subarachnoid"), slices=12, size=192)
    assert coarse.spacing == pytest.approx([3 * step for step in fine.spacing])
    assert np.count_nonzero(coarse.lesion_codes != fine.lesion_codes[1::3, 1::3, 1::3]) <= 2


@pytest.mark.parametrize(("slices", "size"), [(3, 64), (4, 63)])
def test_render_head_too_coarse_is_rejected(slices, size):
    with pytest.raises(ValueError, match=f"not {slices} of {size}"):
        render_adult(slices=slices, size=size)


def test_render_head_tissues_have_their_hounsfield_units():
    image = render_adult().hounsfield[MIDDLE_INDEX]
    fluid, white, grey = np.percentile(image[mask_cranial_cavity(image)], [1, 40, 90])
    assert image[:8, :8].mean() == pytest.approx(-1000, abs=2)
    assert 800 < image.max() < 1500
    assert 0 <= fluid <= 12
    assert 24 <= white <= 31
    assert 33 <= grey <= 43


def test_render_head_has_human_size_and_narrows_at_both_ends(seed):
    widths = measure_widths_mm(render_adult(seed=seed))
    assert 140 < widths.max() < 185
    assert widths[-1] < widths[0] < widths.max()
    assert measure_widths_mm(render_adult(seed=seed, age=1.0)).max() < 0.85 * widths.max()


def test_render_head_face_is_at_top_of_first_slice():
    base = render_adult().hounsfield[0]
    sinuses = ndimage.binary_fill_holes(base > -500) & (base <= -500)
    assert np.nonzero(sinuses)[0].mean() < 45


def test_render_head_fits_field_of_view(heads):
    for _, head in heads:
        assert head.hounsfield[:, [0, -1], :].max() < -500
        assert head.hounsfield[:, :, [0, -1]].max() < -500


def test_render_head_over_a_quarter_of_slices_are_positive(heads):
    assert 0.25 <= np.mean([head.lesion_codes.any(axis=(1, 2)) for _, head in heads]) <= 0.3


def test_render_head_lesions_are_bright_large_and_contiguous(heads):
    for subject, head in heads:
        for name in subject.subtypes:
            blood = head.lesion_codes == 1 + SUBTYPES.index(name)
            areas = blood.sum(axis=(1, 2))
            positive = np.flatnonzero(areas)
            assert len(positive) == np.ptp(positive) + 1 >= 5
            assert areas[positive].min() >= 16
            assert 60 <= np.median(head.hounsfield[blood]) <= 85


def test_render_head_four_slices_show_every_subtype():
    for subject in sample_subjects(30, seed=1):
        labels = np.unique(render_head(subject, slices=4, size=64).lesion_codes)[1:]
        assert tuple(SUBTYPES[label - 1] for label in labels) == subject.subtypes


def test_epidural_lesion_is_short_thick_and_on_skull(seed):
    _, blood, depth_mm, _ = render_middle_slice("epidural", seed)
    assert 0.1 < blood[(depth_mm > 0) & (depth_mm < 3)].mean() < 0.25
    assert 18 < depth_mm[blood].max() < 38


def test_subdural_lesion_is_long_thin_and_on_skull(seed):
    _, blood, depth_mm, _ = render_middle_slice("subdural", seed)
    assert 0.35 < blood[(depth_mm > 0) & (depth_mm < 3)].mean() < 0.5
    assert depth_mm[blood].max() < 18


def test_subarachnoid_lesion_is_thin_and_replaces_fluid(seed):
    _, blood, depth_mm, pixel_mm = render_middle_slice("subarachnoid", seed)
    healthy = render_adult(seed=seed).hounsfield[MIDDLE_INDEX]
    assert ndimage.label(blood)[1] >= 5
    assert np.median(ndimage.distance_transform_edt(blood)[blood]) * pixel_mm < 3
    assert np.mean(healthy[blood] < 22) > 2 * np.mean(healthy[(depth_mm > 0) & ~blood] < 22)


def test_intraparenchymal_lesion_is_deep_and_has_oedema(seed):
    image, blood, depth_mm, _ = render_middle_slice("intraparenchymal", seed)
    assert ndimage.label(blood)[1] == 1
    assert depth_mm[blood].min() > 5
    assert np.median(image[ndimage.binary_dilation(blood, iterations=2) & ~blood]) < 22


def test_intraventricular_lesion_lies_in_ventricles(seed):
    _, blood, depth_mm, _ = render_middle_slice("intraventricular", seed)
    ventricles = (render_adult(seed=seed).hounsfield[MIDDLE_INDEX] < 13) & (depth_mm > 20)
    assert ventricles[blood].mean() > 0.6
    assert ndimage.binary_dilation(ventricles, iterations=3)[blood].mean() > 0.95


def test_scanners_differ_in_noise_offset_and_field_of_view():
    heads = [render_adult(scanner=scanner) for scanner in range(4)]
    air_patches = [head.hounsfield[:, :12, :12] for head in heads]
    assert np.diff(sorted(air.std() for air in air_patches)).min() > 0.5
    assert np.diff(sorted(air.mean() for air in air_patches)).min() > 1
    assert len({head.spacing[1] for head in heads}) == 4


def test_scanners_differ_in_patient_age():
    ages = np.reshape([subject.age for subject in sample_subjects(80, seed=0)], (-1, 4))
    assert ages[:, 1].max() < 19
    assert ages[:, 2].min() > 45


def test_phantom_cohort_labels_match_masks():
    cohort = generate_phantom_cohort(PhantomSettings(patients=4, slices=5, size=64, seed=0))
    assert cohort.synthetic
    assert sum(scan.is_positive for scan in cohort.scans) == 2
    for scan in cohort.scans:
        has_mask = cohort.loaders[scan.id]().masks.any(axis=(1, 2))
        assert [scan_slice.label for scan_slice in scan.slices] == has_mask.tolist()
