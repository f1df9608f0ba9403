"""The assignment of each scan to a site's training or validation part, or to the test part."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from fedmaf_flwr.config.schema import Config, FrozenModel, SplitSettings
from fedmaf_flwr.data.partition import MAX_PARTITION_DRAWS, draw_partition
from fedmaf_flwr.data.split import (
    Patient,
    Split,
    describe_missing_labels,
    describe_patients,
    draw_fold,
    draw_split,
    partition_stratified,
)
from fedmaf_flwr.data.split_files import (
    SPLIT_FORMAT,
    match_sites,
    read_partition_file,
    read_split_file,
)
from fedmaf_flwr.errors import InputError, format_truncated_list
from fedmaf_flwr.scans.cohort import Exclusion, Scan
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.seeding import create_generator


class SiteScans(FrozenModel):
    """The scans that one site trains and validates on."""

    train: tuple[Scan, ...]
    validation: tuple[Scan, ...]


class Assignment(FrozenModel):
    """The scans of each training site, and the test scans."""

    sites: dict[str, SiteScans]
    test: tuple[Scan, ...]
    excluded: tuple[Exclusion, ...]
    notes: tuple[str, ...]
    # The site that each patient comes from, in any part, unless the site is random.
    site_by_patient: dict[str, str] = {}  # noqa: RUF012 - pydantic copies the default.

    @property
    def train(self) -> tuple[Scan, ...]:
        """The training scans of all sites."""
        return sort_scans(scan for site in self.sites.values() for scan in site.train)

    @property
    def validation(self) -> tuple[Scan, ...]:
        """The validation scans of all sites."""
        return sort_scans(scan for site in self.sites.values() for scan in site.validation)

    def pool_sites(self) -> Self:
        """Return the same split with one training site, for centralised training."""
        pooled = SiteScans(train=self.train, validation=self.validation)
        return self.model_copy(update={"sites": {"0": pooled}})

    def build_split_record(self) -> dict[str, object]:
        """Return the content of split.json."""
        return {
            "format": SPLIT_FORMAT,
            "train": get_patient_ids(self.train),
            "validation": get_patient_ids(self.validation),
            "test": get_patient_ids(self.test),
            "sites": {name: get_patient_ids(site.train) for name, site in self.sites.items()},
        }


def get_patient_ids(scans: Iterable[Scan]) -> list[str]:
    """Return the distinct patient ids of `scans`, in order of first appearance."""
    return list(dict.fromkeys(scan.patient for scan in scans))


def sort_scans(scans: Iterable[Scan]) -> tuple[Scan, ...]:
    """Sort `scans` by id, with numbers in numeric order."""
    return tuple(sorted(scans, key=lambda scan: make_natural_sort_key(scan.id)))


def assign_scans(scans: Sequence[Scan], config: Config) -> Assignment:
    """Split the `scans` of one data set by patient, and partition them among sites.

    `config` gives the files or the seed that decide the split and the partition.
    """
    patients, sheet = describe_patients(scans), config.partition.file
    listed_sites, listed_split = read_partition_file(sheet, patients) if sheet else ({}, None)
    if listed_split and (config.split.file or config.split.folds):
        raise InputError(
            f"'{sheet}' has a part column, which fixes the split. "
            "Remove that column, or drop split.file and split.folds."
        )
    split = listed_split or split_patients(patients, config.split)
    if not split.train:
        source = config.split.file or sheet
        raise InputError(f"'{source}' has no training patient. List some under train.")

    notes = []
    if sheet:
        _check_listed_sites(sheet, listed_sites, split)
        site_by_patient = {patient_id: site for patient_id, site in listed_sites.items() if site}
        if not (listed_split or config.split.file):
            notes.append("The partition file has no part column, so the split was drawn.")
    else:
        site_by_patient, notes = _draw_sites(split.train, config)
    site_by_patient |= _distribute_validation(split, site_by_patient, config.split.seed)
    split = hold_out_site(split, site_by_patient, config)

    assignment = build_assignment(scans, split, site_by_patient, config)
    # Random sites say nothing about a patient's origin, so only a held-out one is recorded.
    recorded_ids = listed_sites.keys() | {patient.id for patient in split.test}
    return assignment.model_copy(
        update={
            "excluded": list_unlisted_patients(patients, split),
            "notes": (*describe_missing_labels(split), *notes, *assignment.notes),
            "site_by_patient": {
                patient_id: site
                for patient_id, site in site_by_patient.items()
                if patient_id in recorded_ids
            },
        }
    )


def split_patients(patients: Sequence[Patient], settings: SplitSettings) -> Split:
    """Split `patients` by the file, the fold or the seed in `settings`."""
    if settings.file:
        return read_split_file(settings.file, patients)
    if settings.folds:
        return draw_fold(patients, settings.seed, folds=settings.folds, fold=settings.fold)
    return draw_split(patients, settings.seed)


def hold_out_site(split: Split, site_by_patient: Mapping[str, str], config: Config) -> Split:
    """Return `split` with all the patients of `config.holdout_site`, if any, in its test part.

    `site_by_patient` maps each patient to a site.
    """
    if config.holdout_site is None:
        return split
    site_names = sorted(set(site_by_patient.values()), key=make_natural_sort_key)
    (site,) = match_sites([config.holdout_site], site_names, "holdout_site")
    if config.only_site is not None and site in match_sites(
        [config.only_site], site_names, "only_site"
    ):
        raise InputError(f"'only_site' and 'holdout_site' both name site {site}. Drop one of them.")
    held_out = Split([], [], list(split.test))
    for source, target in ((split.train, held_out.train), (split.validation, held_out.validation)):
        for patient in source:
            (held_out.test if site_by_patient[patient.id] == site else target).append(patient)
    if not held_out.train:
        raise InputError(
            f"'holdout_site={config.holdout_site}' leaves no site to train. "
            "Add another site, or drop holdout_site."
        )
    return held_out


def list_unlisted_patients(patients: Sequence[Patient], split: Split) -> tuple[Exclusion, ...]:
    """Return an exclusion for each of `patients` that is in no part of `split`."""
    listed = {*split.train, *split.validation, *split.test}
    return tuple(
        Exclusion(
            kind="scan",
            item=f"patient {patient.id}",
            reason="not listed in the split or partition file",
            remedy="List the patient there.",
        )
        for patient in patients
        if patient not in listed
    )


def build_assignment(
    scans: Sequence[Scan], split: Split, site_by_patient: Mapping[str, str], config: Config
) -> Assignment:
    """Group `scans` by the part that `split` and the site that `site_by_patient` give a patient.

    This applies `config.missing_metadata` and `config.only_site`.
    """
    site_names = _list_sites(split.train, site_by_patient)
    notes = _describe_sites(site_names, site_by_patient, split)
    all_sites = sorted(set(site_by_patient.values()), key=make_natural_sort_key)
    sites_without_metadata = match_sites(config.missing_metadata, all_sites, "missing_metadata")
    if config.only_site is not None:
        site_names = list(match_sites([config.only_site], site_names, "only_site"))
        notes.append(
            f"Only site {site_names[0]} trains and validates. The test part is that of all sites."
        )
    scans_by_patient: dict[str, list[Scan]] = defaultdict(list)
    for scan in scans:
        scans_by_patient[scan.patient].append(scan)

    def select_scans(patients: Sequence[Patient], site: str | None = None) -> tuple[Scan, ...]:
        return sort_scans(
            scan.drop_metadata() if site in sites_without_metadata else scan
            for patient in patients
            if site is None or site_by_patient[patient.id] == site
            for scan in scans_by_patient[patient.id]
        )

    sites = {
        name: SiteScans(
            train=select_scans(split.train, name), validation=select_scans(split.validation, name)
        )
        for name in site_names
    }
    return Assignment(
        sites=sites,
        test=select_scans(split.test),
        excluded=(),
        notes=tuple(notes),
        site_by_patient=dict(site_by_patient),
    )


def _list_sites(patients: Iterable[Patient], site_by_patient: Mapping[str, str]) -> list[str]:
    return sorted({site_by_patient[patient.id] for patient in patients}, key=make_natural_sort_key)


def _draw_sites(patients: Sequence[Patient], config: Config) -> tuple[dict[str, str], list[str]]:
    """Return a random site for each of `patients`, and a note if the partition was repaired."""
    partition, moved_count = draw_partition(
        patients, sites=config.sites, alpha=config.alpha, seed=config.split.seed
    )
    notes = []
    if moved_count:
        notes.append(
            f"Each of {MAX_PARTITION_DRAWS} draws left a site with too few patients or no positive "
            f"one, so the best was repaired by moving {moved_count} "
            f"patient{'s' if moved_count > 1 else ''}."
        )
    sites = {patient.id: str(index) for index, site in enumerate(partition) for patient in site}
    return sites, notes


def _distribute_validation(
    split: Split, site_by_patient: Mapping[str, str], seed: int
) -> dict[str, str]:
    """Return a training site for each validation patient that `site_by_patient` lacks."""
    site_names = _list_sites(split.train, site_by_patient)
    patients = [patient for patient in split.validation if patient.id not in site_by_patient]
    groups = partition_stratified(patients, len(site_names), create_generator(seed, "validation"))
    return {
        patient.id: name
        for name, group in zip(site_names, groups, strict=True)
        for patient in group
    }


def _describe_sites(
    site_names: Sequence[str], site_by_patient: Mapping[str, str], split: Split
) -> list[str]:
    positive_sites = {site_by_patient[patient.id] for patient in split.train if patient.positive}
    test_only_sites = set(site_by_patient.values()) - set(site_names)
    groups = {
        "Sites with no positive training patient": set(site_names) - positive_sites,
        "Sites that have only test patients, and do not train": test_only_sites,
    }
    return [
        f"{description}: {format_truncated_list(sorted(names, key=make_natural_sort_key))}."
        for description, names in groups.items()
        if names
    ]


def _check_listed_sites(sheet: Path, site_by_patient: Mapping[str, str], split: Split) -> None:
    unlisted = sorted(patient.id for patient in split.train if patient.id not in site_by_patient)
    if unlisted:
        raise InputError(
            f"'{sheet}' gives no site for training patients {format_truncated_list(unlisted)}. "
            "Add them, or add a part column to use only the patients listed."
        )
    listed = [patient for patient in split.validation if patient.id in site_by_patient]
    training_sites = _list_sites(split.train, site_by_patient)
    for site in _list_sites(listed, site_by_patient):
        if site not in training_sites:
            raise InputError(
                f"In '{sheet}', site '{site}' has validation patients but none for training. "
                "Check its spelling, or use a part column to give it a training patient."
            )
