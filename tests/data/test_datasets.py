from pathlib import Path

import pytest
from data.builders import SCANS, build_config, build_scans

from fedmaf_flwr.data.assignment import assign_scans, get_patient_ids
from fedmaf_flwr.data.datasets import assign_datasets, describe_datasets, read_datasets
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.scans.cohort import Cohort, compute_fingerprint
from fedmaf_flwr.scans.duplicates import ScanSignature
from fedmaf_flwr.storage.files import write_json

PARTS = ("train", "validation", "test")
# The ids 001 to 020 are in all three. Ties between strata depend on each site's own counts.
SCANS_BY_SITE = {
    "east": build_scans([[("subdural",), ("epidural",)]] * 6 + [[("subdural",)]] * 7 + [[()]] * 12),
    "north": SCANS,
    "south": build_scans([[(), ("epidural",)]] * 8 + [[()]] * 12),
}


def read_sites(*overrides, sites=tuple(SCANS_BY_SITE), copies=None):
    """Read `sites`. `copies` maps a qualified scan id to the id of the scan that it duplicates."""

    def read_site(path, config):
        scans = SCANS_BY_SITE[path.name]
        images = {scan.id: f"{path.name}/{scan.id}" for scan in scans}
        return Cohort(
            name=path.name,
            scans=tuple(scans),
            loaders={scan_id: lambda image=image: image for scan_id, image in images.items()},
            signatures={
                scan_id: ScanSignature(image, (copies or {}).get(image, image), b"")
                for scan_id, image in images.items()
            },
        )

    config = build_config(*overrides)
    return read_datasets([Path("/data", site) for site in sites], config, read_site), config


def assign_sites(*overrides, **options):
    return assign_datasets(*read_sites(*overrides, **options))


def list_site_ids(assignment, part, site):
    patient_ids = get_patient_ids(getattr(assignment, part))
    return [patient_id for patient_id in patient_ids if patient_id.startswith(f"{site}/")]


def test_read_datasets_one_path_keeps_ids_and_fingerprint():
    datasets, config = read_sites(sites=["north"])
    assignment = assign_datasets(datasets, config)
    assert assignment == assign_scans(SCANS, config)
    description = describe_datasets(datasets, assignment)
    assert description["fingerprint"] == compute_fingerprint(SCANS)
    assert "sites" not in description


def test_read_datasets_colliding_ids_stay_distinct_in_any_order():
    datasets, config = read_sites(sites=["south", "north", "east"])
    assert datasets.cohort.scans == read_sites()[0].cohort.scans
    assert len(get_patient_ids(datasets.cohort.scans)) == 25 + 82 + 20
    assert all(datasets.cohort.loaders[scan.id]() == scan.id for scan in datasets.cohort.scans)
    description = describe_datasets(datasets, assign_datasets(datasets, config))
    assert description["name"] == "east + north + south"
    patient_counts = {site: data["patients"] for site, data in description["sites"].items()}
    assert patient_counts == {"east": 25, "north": 82, "south": 20}


@pytest.mark.parametrize(
    ("sites", "overrides", "message"),
    [
        (["north", "north"], [], "are one data set"),
        (["a/north", "b/North"], [], "would both be site 'North'.*symbolic link"),
        (["north", "south"], ["labels=sheet.csv"], "cannot serve 2 data sets"),
        (["north", "south"], ["partition.file=sites.csv"], "each one is a site"),
    ],
)
def test_read_datasets_ambiguous_request_raises(sites, overrides, message):
    with pytest.raises(InputError, match=message):
        read_sites(*overrides, sites=sites)


def test_read_datasets_errors_name_their_site():
    def fail_loading():
        raise InputError("Scan 001: it is corrupt.")

    cohort = Cohort("", tuple(SCANS[:1]), {"001": fail_loading})
    datasets = read_datasets([Path("/a"), Path("/b")], build_config(), lambda *_: cohort)
    for _ in range(2):
        with pytest.raises(InputError, match=r"^Site b: Scan 001"):
            datasets.cohort.loaders["b/001"]()
    with pytest.raises(InputError, match=r"^Site south: 'split.folds=21' is more than the 20"):
        assign_sites("split.folds=21")


@pytest.mark.parametrize("overrides", [(), ("split.seed=5",), ("split.folds=4", "split.fold=2")])
def test_assign_datasets_splits_each_site_as_its_data_set_alone(overrides):
    assignment = assign_sites(*overrides)
    assert list(assignment.sites) == list(SCANS_BY_SITE)
    for site, scans in SCANS_BY_SITE.items():
        alone = assign_scans(scans, build_config(*overrides))
        for part in PARTS:
            expected = [f"{site}/{scan.patient}" for scan in getattr(alone, part)]
            assert list_site_ids(assignment, part, site) == expected
            assert {assignment.site_by_patient[patient_id] for patient_id in expected} == {site}
        site_scans = assignment.sites[site]
        assert get_patient_ids(site_scans.train) == list_site_ids(assignment, "train", site)


def test_assign_datasets_split_record_as_split_file_reproduces_assignment(tmp_path):
    original = assign_sites("split.seed=3")
    write_json(path := tmp_path / "split.json", original.build_split_record())
    assert assign_sites(f"split.file={path}") == original


def test_assign_datasets_split_file_omitting_site_raises(tmp_path):
    content = {"train": ["north/001"], "validation": ["south/001"], "test": ["east/001"]}
    write_json(path := tmp_path / "split.json", content)
    with pytest.raises(InputError, match=r'no training patient of site south.*"south/ID"'):
        assign_sites(f"split.file={path}")


def test_assign_datasets_holdout_site_tests_all_its_patients_and_keeps_other_splits():
    federation, assignment = assign_sites(), assign_sites("holdout_site=SOUTH")
    assert assignment.sites == {site: federation.sites[site] for site in ("east", "north")}
    assert len(list_site_ids(assignment, "test", "south")) == 20
    for site in ("east", "north"):
        assert list_site_ids(assignment, "test", site) == list_site_ids(federation, "test", site)


def test_assign_datasets_only_site_and_pooling_keep_test_patients_and_their_sites():
    federation, alone = assign_sites(), assign_sites("only_site=east")
    assert list(alone.sites) == ["east"]
    for assignment in (alone, federation.pool_sites()):
        assert assignment.test == federation.test
        assert assignment.site_by_patient == federation.site_by_patient


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["holdout_site=nort"], "'holdout_site' names site 'nort'.*Did you mean 'north'"),
        (["holdout_site=east", "only_site=East"], "both name site east"),
    ],
)
def test_assign_datasets_invalid_holdout_site_raises(overrides, message):
    with pytest.raises(InputError, match=message):
        assign_sites(*overrides)


@pytest.mark.parametrize("north_part", PARTS)
@pytest.mark.parametrize("south_part", PARTS)
def test_assign_datasets_scan_at_two_sites_is_kept_once_in_later_part(north_part, south_part):
    original = assign_sites()
    north_id = list_site_ids(original, north_part, "north")[0]
    south_id = list_site_ids(original, south_part, "south")[0]
    assignment = assign_sites(copies={south_id: north_id})
    occurrences = [
        part
        for part in PARTS
        for scan in getattr(assignment, part)
        if scan.id in (north_id, south_id)
    ]
    assert occurrences == [max(north_part, south_part, key=PARTS.index)]
    assert sum(len(getattr(assignment, part)) for part in PARTS) == 25 + 82 + 20 - 1
    (exclusion,) = assignment.excluded
    assert north_id in exclusion.item
    assert south_id in exclusion.item


def test_assign_datasets_scan_of_holdout_site_never_trains_elsewhere():
    original = assign_sites()
    east_id, south_id = (list_site_ids(original, "train", site)[0] for site in ("east", "south"))
    assignment = assign_sites("holdout_site=south", copies={south_id: east_id})
    assert south_id in get_patient_ids(assignment.test)
    assert east_id not in get_patient_ids(assignment.train)


def test_assign_datasets_site_of_only_copies_raises():
    copies = {f"south/{scan.id}": "north/001" for scan in SCANS_BY_SITE["south"]}
    with pytest.raises(InputError, match="Site south has no training patient once the scans"):
        assign_sites(copies=copies)
