"""Merging of patient ids that refer to one person, so that the parts of a split are disjoint."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from fedmaf_flwr.errors import format_truncated_list
from fedmaf_flwr.image_io.source import ScanSource
from fedmaf_flwr.scans.cohort import Scan
from fedmaf_flwr.scans.duplicates import ScanSignature, find_duplicate_scans
from fedmaf_flwr.scans.identifiers import normalize_id


def link_patients(
    scans: Sequence[Scan],
    sources: Mapping[str, ScanSource],
    signatures: Mapping[str, ScanSignature],
) -> tuple[tuple[Scan, ...], list[str]]:
    """Give one patient id to `scans` that share a sheet's patient, a PatientID or their images.

    `sources` and `signatures` are keyed by scan id. Returns the updated scans and the warnings.
    """
    links = DisjointSet(scan.id for scan in scans)
    first_scan_ids: dict[tuple[str, str], str] = {}
    for scan in scans:
        keys = [("sheet", normalize_id(scan.patient))]
        if sources[scan.id].has_patient_id:
            keys.append(("header", sources[scan.id].patient))
        for key in keys:
            links.merge(scan.id, first_scan_ids.setdefault(key, scan.id))
    warnings = _describe_links(_group_scans(scans, links), sources)

    duplicates = find_duplicate_scans(signatures)
    for first_id, *other_ids in duplicates:
        for scan_id in other_ids:
            links.merge(first_id, scan_id)
    if duplicates:
        groups = format_truncated_list([format_truncated_list(ids) for ids in duplicates], 8, "; ")
        warnings.insert(
            0,
            f"Scans {groups} have the same images, so each such group counts as one patient. "
            "Keep one scan of each.",
        )
    patients = {
        links[group[0].id]: min(scan.patient for scan in group)
        for group in _group_scans(scans, links)
    }
    linked = (scan.model_copy(update={"patient": patients[links[scan.id]]}) for scan in scans)
    return tuple(linked), warnings


def _group_scans(scans: Sequence[Scan], links: DisjointSet) -> list[list[Scan]]:
    groups: dict[str, list[Scan]] = defaultdict(list)
    for scan in scans:
        groups[links[scan.id]].append(scan)
    return list(groups.values())


def _describe_links(groups: Sequence[list[Scan]], sources: Mapping[str, ScanSource]) -> list[str]:
    merged, inferred = [], []
    for group in groups:
        patients = sorted({scan.patient for scan in group})
        group_sources = [sources[scan.id] for scan in group]
        if len(set(map(normalize_id, patients))) > 1:
            merged.append(" and ".join(patients))
        elif len(group) > 1 and all(
            not source.has_patient_id and source.patient == patients[0] for source in group_sources
        ):
            inferred.append(f"{patients[0]} ({len(group)} scans)")
    templates = {
        "The sheet's patients {} share a PatientID, so they count as one.": merged,
        "By their directory or file names, these count as one patient each: {}. If they are "
        "several, give a sheet with scan and patient columns.": inferred,
    }
    return [
        template.format(format_truncated_list(items, separator="; "))
        for template, items in templates.items()
        if items
    ]
