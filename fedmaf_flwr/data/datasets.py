"""The data sets of a simulation. With several, each one is a site named after its directory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.data.assignment import (
    Assignment,
    assign_scans,
    build_assignment,
    hold_out_site,
    list_unlisted_patients,
    split_patients,
)
from fedmaf_flwr.data.split import PARTS, Split, describe_missing_labels, describe_patients
from fedmaf_flwr.errors import InputError, format_truncated_list
from fedmaf_flwr.image_io.cohort_reader import read_cohort
from fedmaf_flwr.scans.cohort import Cohort, Exclusion, Scan, describe_cohort
from fedmaf_flwr.scans.duplicates import find_duplicate_scans
from fedmaf_flwr.scans.identifiers import make_natural_sort_key, normalize_id
from fedmaf_flwr.text import escape_text

CohortReader = Callable[[Path | None, Config], Cohort]


@dataclass(frozen=True)
class Datasets:
    """One cohort of all the scans and, if there are several data sets, the cohort of each site.

    With several, every scan and patient id has the form SITE/ID, so ids cannot collide.
    """

    cohort: Cohort
    scans_by_path: dict[Path, Sequence[Scan]]  # Empty for the phantom.
    site_cohorts: Mapping[str, Cohort] = field(default_factory=dict)


def read_datasets(
    paths: Sequence[Path], config: Config, cohort_reader: CohortReader = read_cohort
) -> Datasets:
    """Read each of `paths` with `cohort_reader`, or generate the phantom if `paths` is empty.

    The result does not depend on the order of `paths`. `config` supplies the data settings.
    """
    if len(paths) <= 1:
        cohort = cohort_reader(paths[0] if paths else None, config)
        return Datasets(cohort, dict.fromkeys(paths, cohort.scans))
    if config.labels:
        raise InputError(
            f"One label sheet, '{config.labels}', cannot serve {len(paths)} data sets. "
            "Put each data set's sheet in its own directory as labels.csv, and drop --labels."
        )
    if config.partition.file:
        raise InputError(
            "'partition.file' cannot be used with several data sets, because each one is a site. "
            "Drop partition.file, or give one --data."
        )
    site_cohorts, scans_by_path = {}, dict[Path, Sequence[Scan]]()
    for site, path in name_sites(paths).items():
        with _prefix_errors(site):
            site_cohorts[site] = _qualify_ids(cohort_reader(path.resolve(), config), site)
        scans_by_path[path.resolve()] = site_cohorts[site].scans
    return Datasets(_join_cohorts(site_cohorts), scans_by_path, site_cohorts)


def name_sites(paths: Sequence[Path]) -> dict[str, Path]:
    """Return `paths` by site name, sorted. A symbolic link gives its own name, not its target's."""
    paths_by_key: dict[object, Path] = {}
    for path in paths:
        if other := paths_by_key.get(path.resolve()):
            raise InputError(f"--data '{other}' and '{path}' are one data set. Give it once.")
        if other := paths_by_key.get(normalize_id(path.name)):
            raise InputError(
                f"--data '{other}' and '{path}' would both be site '{path.name}'. "
                "Rename one directory, or give a symbolic link to it with another name."
            )
        paths_by_key[path.resolve()] = paths_by_key[normalize_id(path.name)] = path
    paths_by_site = {escape_text(path.name): path for path in paths}
    return {site: paths_by_site[site] for site in sorted(paths_by_site, key=make_natural_sort_key)}


def assign_datasets(datasets: Datasets, config: Config) -> Assignment:
    """Split `datasets` by patient, with the split settings of `config`.

    One data set is partitioned among simulated sites. Each of several is split as it would be
    alone, and a patient whose scan is at several sites is then kept at only one.
    """
    if not datasets.site_cohorts:
        return assign_scans(datasets.cohort.scans, config)
    site_by_patient = {
        scan.patient: site
        for site, cohort in datasets.site_cohorts.items()
        for scan in cohort.scans
    }
    patients = describe_patients(datasets.cohort.scans)
    if config.split.file:
        split = split_patients(patients, config.split)
        unlisted = list_unlisted_patients(patients, split)
    else:
        split, unlisted = _split_each_site(datasets.site_cohorts, config), ()
    original_test_ids = {patient.id for patient in split.test}
    split = hold_out_site(split, site_by_patient, config)
    split, duplicates = _drop_duplicate_patients(
        split, datasets.cohort, site_by_patient, original_test_ids
    )
    _check_training_patients(split, site_by_patient, duplicates, config)

    assignment = build_assignment(datasets.cohort.scans, split, site_by_patient, config)
    notes = ("Each data set is a site, so the settings 'sites' and 'alpha' are not used.",)
    return assignment.model_copy(
        update={
            "excluded": (*unlisted, *duplicates),
            "notes": (*notes, *describe_missing_labels(split), *assignment.notes),
        }
    )


def describe_datasets(datasets: Datasets, assignment: Assignment) -> dict[str, Any]:
    """Return the summary's `data` section for `datasets`, with the exclusions of `assignment`."""
    exclusions = (*datasets.cohort.excluded, *assignment.excluded)
    description = describe_cohort(datasets.cohort) | {"excluded": list(map(dict, exclusions))}
    if datasets.site_cohorts:
        description["sites"] = {
            site: describe_cohort(replace(cohort, excluded=()))
            for site, cohort in datasets.site_cohorts.items()
        }
    return description


@contextmanager
def _prefix_errors(site: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Site {site}: {error}") from None


def _qualify_ids(cohort: Cohort, site: str) -> Cohort:
    """Return `cohort` with `site` in front of each id and each message."""
    return replace(
        cohort,
        scans=tuple(
            scan.model_copy(update={"id": f"{site}/{scan.id}", "patient": f"{site}/{scan.patient}"})
            for scan in cohort.scans
        ),
        loaders={
            f"{site}/{scan_id}": _prefix_errors(site)(loader)
            for scan_id, loader in cohort.loaders.items()
        },
        signatures={f"{site}/{scan_id}": value for scan_id, value in cohort.signatures.items()},
        excluded=tuple(
            exclusion.model_copy(update={"item": f"{site}/{exclusion.item}"})
            for exclusion in cohort.excluded
        ),
        notes=tuple(f"Site {site}: {note}" for note in cohort.notes),
        warnings=tuple(f"Site {site}: {warning}" for warning in cohort.warnings),
    )


def _join_cohorts(site_cohorts: Mapping[str, Cohort]) -> Cohort:
    cohorts = site_cohorts.values()
    return Cohort(
        name=" + ".join(site_cohorts),
        scans=tuple(scan for cohort in cohorts for scan in cohort.scans),
        loaders={key: loader for cohort in cohorts for key, loader in cohort.loaders.items()},
        synthetic=all(cohort.synthetic for cohort in cohorts),
        credit=" ".join(dict.fromkeys(cohort.credit for cohort in cohorts if cohort.credit)),
        label_disagreements=sum(cohort.label_disagreements for cohort in cohorts),
        excluded=tuple(exclusion for cohort in cohorts for exclusion in cohort.excluded),
        notes=tuple(note for cohort in cohorts for note in cohort.notes),
        warnings=tuple(warning for cohort in cohorts for warning in cohort.warnings),
        signatures={key: value for cohort in cohorts for key, value in cohort.signatures.items()},
    )


def _split_each_site(site_cohorts: Mapping[str, Cohort], config: Config) -> Split:
    """A common prefix keeps the order of ids, so each site is split as its data set alone is."""
    combined = Split([], [], [])
    for site, cohort in site_cohorts.items():
        with _prefix_errors(site):
            split = split_patients(describe_patients(cohort.scans), config.split)
        for part in PARTS:
            getattr(combined, part).extend(getattr(split, part))
    return combined


def _drop_duplicate_patients(
    split: Split, cohort: Cohort, site_by_patient: Mapping[str, str], preferred_ids: set[str]
) -> tuple[Split, list[Exclusion]]:
    """Keep one of each group of patients in `split` who share a scan across sites.

    Test outranks validation, and validation outranks training. Within a part, `preferred_ids`
    come first. A second copy could leak into the test, and would double the patient's ε.
    """
    ranks = {
        patient.id: (rank, patient.id not in preferred_ids, make_natural_sort_key(patient.id))
        for rank, patients in enumerate((split.test, split.validation, split.train))
        for patient in patients
    }
    kept_by_dropped: dict[str, str] = {}
    for group in _group_linked_patients(cohort):
        patient_ids = sorted(group & ranks.keys(), key=ranks.__getitem__)
        if len({site_by_patient[patient_id] for patient_id in group}) > 1:
            kept_by_dropped |= dict.fromkeys(patient_ids[1:], patient_ids[0])
    parts = (
        [patient for patient in getattr(split, part) if patient.id not in kept_by_dropped]
        for part in PARTS
    )
    exclusions = [
        Exclusion(
            kind="scan",
            item=f"patient {dropped_id} (kept as {kept_by_dropped[dropped_id]})",
            reason="another site has the same scan",
            remedy="Keep each patient in one data set.",
        )
        for dropped_id in sorted(kept_by_dropped, key=make_natural_sort_key)
    ]
    return Split(*parts), exclusions


def _group_linked_patients(cohort: Cohort) -> list[set[str]]:
    """Return the groups of patient ids that duplicate scans of `cohort` connect."""
    from scipy.cluster.hierarchy import DisjointSet

    patient_by_scan = {scan.id: scan.patient for scan in cohort.scans}
    signatures = {key: value for key, value in cohort.signatures.items() if key in patient_by_scan}
    groups = DisjointSet(patient_by_scan.values())
    for first_id, *other_ids in find_duplicate_scans(signatures):
        for scan_id in other_ids:
            groups.merge(patient_by_scan[first_id], patient_by_scan[scan_id])
    return [group for group in groups.subsets() if len(group) > 1]


def _check_training_patients(
    split: Split,
    site_by_patient: Mapping[str, str],
    duplicates: Sequence[Exclusion],
    config: Config,
) -> None:
    """Raise InputError for a site that has no training patient and is not a test site."""
    parts_by_site: dict[str, set[str]] = defaultdict(set)
    for part in PARTS:
        for patient in getattr(split, part):
            parts_by_site[site_by_patient[patient.id]].add(part)
    may_only_test = bool(split.train and config.split.file)
    for site in dict.fromkeys(site_by_patient.values()):
        is_held_out = normalize_id(site) == normalize_id(config.holdout_site or "")
        is_test_site = parts_by_site[site] == {"test"} and (is_held_out or may_only_test)
        if "train" in parts_by_site[site] or is_test_site:
            continue
        if duplicates:
            items = format_truncated_list([exclusion.item for exclusion in duplicates], 2)
            raise InputError(
                f"Site {site} has no training patient once the scans that are also at another "
                f"site are left out: {items}. Give data sets with different patients."
            )
        raise InputError(
            f"'{config.split.file}' has no training patient of site {site}. "
            f'List some under train, as "{site}/ID", or drop that --data.'
        )
