"""The sentences that the terminal, the report and the model card share."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedmaf_flwr.errors import format_truncated_list
from fedmaf_flwr.report.formatting import (
    format_label,
    format_number,
    format_probability,
    format_quantity,
)
from fedmaf_flwr.report.headline import (
    count_cases,
    get_scored_part,
    has_intervals,
    list_site_results,
)
from fedmaf_flwr.report.summary import BaseSummary, Endpoints, EvaluationResults, RunSummary

RESEARCH_ONLY = "Research use only. This is not a medical device, and must not guide patient care."


def list_caveats(summary: RunSummary, *, shows_metrics: bool = True) -> list[tuple[str, str]]:
    """Return the (fact, consequence) pairs that qualify the run in `summary`.

    `shows_metrics` is False if the reader will not see its metrics.
    """
    caveats = []
    if summary["data"]["synthetic"]:
        consequence = "The metrics show that the software works, and say nothing about real scans."
        caveats.append(("The data is synthetic.", consequence))
    if summary["config"]["privacy"].get("epsilon") == "inf":
        caveats.append(
            ("No noise was added.", "With privacy.epsilon=inf, the model is not private.")
        )
    if summary["config"].get("attack", {}).get("sites") and not summary.get("deployed"):
        caveats.append(("Some sites were malicious.", "The model was trained under attack."))
    part = get_scored_part(summary)
    if part == "validation" and shows_metrics:
        fact = "The overall metrics are on validation patients, not test patients."
        consequence = "They are optimistic: the round and the thresholds were selected on them."
        caveats.append((fact, consequence))
    if part is None and not list_site_results(summary):
        caveats.append(("No patients were scored.", "The model's accuracy is unknown."))
    if refused_count := summary.get("refused_replies"):
        consequence = "The model was trained without them. sites.csv lists each, with its reason."
        caveats.append((f"Sites' replies were refused: {refused_count} in all.", consequence))
    return caveats


def describe_scored_patients(summary: EvaluationResults) -> str:
    """Describe the patients behind the overall metrics of `summary`."""
    part = get_scored_part(summary)
    return describe_patients(summary[part], part) if part else "no patients"


def describe_patients(endpoints: Endpoints, part: str) -> str:
    """Count the cases behind `endpoints`, whose patients are those of `part`.

    For example: "13 test patients (7 with haemorrhage) and 404 slices (64 with haemorrhage)".
    """
    phrases = []
    for metrics, noun in (
        (endpoints["patient"], f"{part} patient"),
        (endpoints["stage1"], "slice"),
    ):
        if metrics:
            case_count, positive_count = count_cases(metrics)
            phrases.append(
                f"{format_quantity(case_count, noun)} ({positive_count:,} with haemorrhage)"
            )
    return " and ".join(phrases)


def describe_intervals(endpoints: Iterable[Endpoints]) -> str:
    """Say how the intervals of `endpoints` were computed, or why there are none."""
    if any(map(has_intervals, endpoints)):
        return "Intervals are 95%, from a bootstrap over patients."
    return "There are no intervals, which need the individual scores of at least two patients."


def describe_data(data: Mapping[str, Any]) -> str:
    """Return the name and the counts of the cohort that `data` summarizes."""
    counts = [
        format_quantity(data["patients"], "patient"),
        format_quantity(data["slices"], "slice"),
    ]
    if data.get("scans", data["patients"]) != data["patients"]:
        counts.insert(1, format_quantity(data["scans"], "scan"))
    weakly_labelled_count = data.get("unlocated_scans")
    if data.get("labelled", True) and (data.get("positive_slices") or weakly_labelled_count == 0):
        counts.append(f"{data['positive_slices']:,} with haemorrhage")
    text = f"{data['name']}{' (synthetic)' if data['synthetic'] else ''}: {', '.join(counts)}."
    if weakly_labelled_count:
        text += f" Positive scans without slice labels: {weakly_labelled_count:,}."
    return text


def group_exclusions(exclusions: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return a line for each distinct reason in `exclusions`, with its items and its remedy."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for exclusion in exclusions:
        key = (exclusion["kind"], exclusion["reason"], exclusion["remedy"])
        groups.setdefault(key, []).append(exclusion["item"])
    return [
        f"{format_truncated_list(items, separator='; ')} ({format_quantity(len(items), kind)}): "
        f"{reason}. {remedy}"
        for (kind, reason, remedy), items in groups.items()
    ]


def build_threshold_rows(summary: BaseSummary) -> list[tuple[str, str, str]]:
    """Return the (decision, threshold, selection rule) of each threshold in `summary`."""
    thresholds = summary["thresholds"]
    detection_rule, subtype_rule = "Youden's index", "Best F1"
    if target := thresholds.get("target_sensitivity"):
        detection_rule = f"A target sensitivity of {target:g}, with a margin"
        subtype_rule = "Predicted no more often than labelled"
    rows = [(name, thresholds[name], detection_rule) for name in ("stage1", "patient")]
    rows += [(name, value, subtype_rule) for name, value in thresholds["subtypes"].items()]
    default_rule = "Default: validation lacked positive or negative cases"
    if thresholds.get("withheld"):
        default_rule = "Default: the run was private. Fit it with fedmaf calibrate."
    exceptions = {
        **dict.fromkeys(thresholds.get("inherited", ()), "Kept from the original model"),
        **dict.fromkeys(thresholds["defaulted"], default_rule),
    }
    return [
        (format_label(name), format_probability(value), exceptions.get(name, rule))
        for name, value, rule in rows
    ]


def describe_rounds(summary: RunSummary) -> str:
    """Say why the training in `summary` ended, and which round's model was kept."""
    if summary.get("budget_spent"):
        ending = "spent its privacy budget after"
    else:
        ending = "stopped early after" if summary["stopped_early"] else "ran for"
    return (
        f"Training {ending} {format_quantity(summary['rounds_run'], 'round')}, "
        f"and the model is that of round {summary['best_round']}."
    )


def describe_privacy_guarantee(summary: RunSummary) -> str:
    """State the differential-privacy guarantee of the run in `summary`, or that it has none."""
    privacy = summary["privacy"]
    if privacy["unit"] == "none":
        return (
            "Trained without differential privacy. Sites send model updates rather than scans, "
            "but the updates and the model can still reveal information about training patients."
        )
    return (
        f"Trained with differential privacy for each {privacy['unit']}: "
        f"ε = {format_number(privacy['epsilon_spent'], '.2f')} spent of "
        f"{format_number(privacy['epsilon'], '.2f')} planned, "
        f"at δ = {format_number(privacy['delta'], 'g')}.{describe_patient_epsilon(privacy)} "
        "Validation and test patients have no such guarantee, "
        "and the numbers of patients and slices are treated as public."
    )


def describe_patient_epsilon(privacy: Mapping[str, Any]) -> str:
    """State the patient-level ε that a slice-level `privacy` plan implies, or return ""."""
    if not (slice_count := privacy.get("patient_slices")):
        return ""
    epsilon = "∞" if privacy["patient_epsilon"] is None else f"{privacy['patient_epsilon']:.3g}"
    return f" For a patient with {slice_count} slices, the plan gives only ε = {epsilon}."
