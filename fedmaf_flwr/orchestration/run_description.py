"""The lines that describe a run before it trains."""

from collections.abc import Iterator

from fedmaf_flwr.orchestration.plan import RunPlan
from fedmaf_flwr.report.statements import describe_data, describe_patient_epsilon, group_exclusions
from fedmaf_flwr.server.checkpoint import Progress

_MAX_EXCLUSION_LINES = 5


def describe_run(plan: RunPlan, progress: Progress | None) -> Iterator[str]:
    """Describe the data, method and privacy of `plan`, and the `progress` that it resumes."""
    config, sites = plan.config, plan.get_site_counts()
    yield describe_data(plan.data)
    exclusions = group_exclusions(plan.data["excluded"])
    yield from (f"Left out: {line}" for line in exclusions[:_MAX_EXCLUSION_LINES])
    if exclusions[_MAX_EXCLUSION_LINES:]:
        yield "`fedmaf check` and the report list the other exclusions."
    yield from plan.notes
    if (decay_rounds := config.train.decay_rounds) and decay_rounds < config.rounds:
        yield (
            f"With train.decay_rounds={decay_rounds}, the learning rate is near zero in the last "
            f"{config.rounds - decay_rounds} of the {config.rounds} rounds."
        )
    slice_count = sum(counts.slices for counts in sites.values())
    yield (
        f"{config.strategy['name']} on {len(sites)} site{'s' * (len(sites) > 1)}, "
        f"{slice_count:,} training slices at {config.image_size} px."
    )
    if (guarantee := plan.guarantee) and guarantee.epsilon is not None:
        yield (
            f"Privacy for each {guarantee.mechanism.unit}: ε = {guarantee.epsilon:.2f} at "
            f"δ = {guarantee.delta:g}, with σ = {guarantee.mechanism.sigma:.3f} over "
            f"{guarantee.planned_steps:,} steps.{describe_patient_epsilon(dict(guarantee))}"
        )
    if progress and (round_count := len(progress.rounds)):
        if not progress.is_complete(config.rounds):
            yield f"Resuming after round {round_count}."
        elif round_count < config.rounds:
            is_early_stop = progress.final_evaluation.out_of_patience
            cause = "stopped early" if is_early_stop else "spent its privacy budget"
            yield f"The run {cause} after round {round_count}, so it trains no further."
