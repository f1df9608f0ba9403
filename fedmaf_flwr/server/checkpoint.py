"""The server's state between rounds, in one file that is replaced atomically."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field
from safetensors import SafetensorError
from safetensors.numpy import save_file

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.evaluation.decisions import DecisionCounts
from fedmaf_flwr.evaluation.distribution import ImageRange
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.federation.aggregation import State
from fedmaf_flwr.federation.protocol import Request, StateReference
from fedmaf_flwr.model.layout import FlatWeights, Layout
from fedmaf_flwr.server.history import RoundRow, SiteRow
from fedmaf_flwr.server.model_selection import RoundValidation
from fedmaf_flwr.storage.files import write_atomically
from fedmaf_flwr.storage.formats import StoredFormat, parse_json
from fedmaf_flwr.storage.tensors import open_tensor_file, read_tensor_file

CHECKPOINT_FILE = "checkpoint.safetensors"
_STATE_PREFIX = "state/"
_REMEDY = "Restore it from a copy, or start over with --force."


def _migrate_checkpoint_v1(document: dict[str, Any]) -> dict[str, Any]:
    """Format 2 records the rounds in which sites saved a state. No site did before it."""
    return document | {"progress": document["progress"] | {"state_rounds": {}}}


CHECKPOINT_FORMAT = StoredFormat("checkpoint", migrations=(_migrate_checkpoint_v1,))


class FinalEvaluation(FrozenModel):
    """The results of the requests after the last round.

    Training never reads them, so an extended run equals an uninterrupted one.
    """

    last_row: RoundRow
    refused: tuple[SiteRow, ...]
    best_round: int
    out_of_patience: bool
    out_of_budget: bool
    validation: ValidationCounts  # Of the best round, pooled over the sites.
    validation_by_site: dict[str, ValidationCounts] = Field(default_factory=dict)
    decisions_by_site: dict[str, DecisionCounts] = Field(default_factory=dict)
    thresholds: Thresholds
    validation_decisions: DecisionCounts | None = None  # At those thresholds.
    image_range: ImageRange | None = None
    client_accuracy: dict[str, float]
    personalized_sites: tuple[str, ...] = ()  # Those that saved a model of their own.
    epsilon_spent: dict[str, float] = Field(default_factory=dict)  # Includes unused training.
    bytes_down: int
    bytes_up: int


class Progress(FrozenModel):
    """The part of a checkpoint that is JSON."""

    layout: Layout
    rounds: tuple[RoundRow, ...] = ()
    sites: tuple[SiteRow, ...] = ()
    best: RoundValidation | None = None  # Excludes the last round, which is not yet validated.
    closing: FinalEvaluation | None = None
    # By site, the rounds whose reply was used and whose state the site therefore saved.
    state_rounds: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    is_personalized: bool = False
    withholds_tensors: bool = False  # Whether some tensors never leave the sites.

    def is_complete(self, round_count: int) -> bool:
        """Return whether a run of `round_count` rounds has nothing left to send."""
        final = self.closing
        return final is not None and (
            final.out_of_patience or final.out_of_budget or len(self.rounds) >= round_count
        )

    def append_round(
        self,
        row: RoundRow,
        site_rows: tuple[SiteRow, ...],
        previous: RoundValidation,
        best: RoundValidation | None,
    ) -> Self:
        """Add a round's `row` and `site_rows`, the `previous` round's metrics, and the `best`."""
        changes = {
            "rounds": (*self.rounds[:-1], *map(previous.add_metrics, self.rounds[-1:]), row),
            "sites": (*self.sites, *site_rows),
            "best": best,
            "closing": None,
        }
        return self.model_copy(update=changes)

    def record_site_states(self, requests: Iterable[Request]) -> Self:
        """Note the states that the sites saved for `requests`, whose replies were used."""
        state_rounds, references = dict(self.state_rounds), []
        for request in requests:
            if request.state:
                state_rounds[request.site] = (*state_rounds.get(request.site, ()), request.round)
                references.append(request.state)
        changes = {
            "state_rounds": state_rounds,
            "is_personalized": self.is_personalized
            or any(state.is_personalized for state in references),
            "withholds_tensors": self.withholds_tensors
            or any(state.withholds_tensors for state in references),
        }
        return self.model_copy(update=changes)

    def find_site_states(self, best_round: int) -> dict[str, StateReference]:
        """Return each site's latest state, and the state that it had after `best_round`."""
        return {
            site: StateReference(
                last_round=rounds[-1],
                best_round=max((number for number in rounds if number <= best_round), default=0),
            )
            for site, rounds in self.state_rounds.items()
        }

    @property
    def final_evaluation(self) -> FinalEvaluation:
        """That of a complete run."""
        assert self.closing is not None
        return self.closing

    @property
    def round_rows(self) -> tuple[RoundRow, ...]:
        return (*self.rounds[:-1], self.closing.last_row) if self.closing else self.rounds

    @property
    def site_rows(self) -> tuple[SiteRow, ...]:
        return (*self.sites, *self.closing.refused) if self.closing else self.sites


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    model: FlatWeights  # After the last round.
    best_model: FlatWeights | None  # That of `progress.best`.
    state: State  # The strategy's.

    def get_model(self, round_number: int) -> FlatWeights:
        """Return the model of `round_number`, which is the last round or the best."""
        if round_number == len(self.progress.rounds):
            return self.model
        assert self.best_model is not None
        return self.best_model


def write_checkpoint(run_directory: Path, checkpoint: Checkpoint) -> None:
    """Replace the checkpoint in `run_directory` with `checkpoint`."""
    arrays = {_STATE_PREFIX + name: values for name, values in checkpoint.state.items()}
    arrays["model"] = checkpoint.model
    if checkpoint.best_model is not None:
        arrays["best_model"] = checkpoint.best_model
    header = {
        "format": str(CHECKPOINT_FORMAT.version),
        "progress": checkpoint.progress.model_dump_json(),
    }
    with write_atomically(run_directory / CHECKPOINT_FILE) as temporary_path:
        try:
            save_file(arrays, temporary_path, metadata=header)
        except SafetensorError as error:
            raise OSError(str(error)) from None


def read_progress(run_directory: Path) -> Progress:
    """Read the checkpoint in `run_directory`, without its arrays."""
    path = run_directory / CHECKPOINT_FILE
    try:
        with open_tensor_file(path, "np") as stored:
            header = stored.metadata()
        progress = parse_json(header["progress"], path, _REMEDY)
        document = {"format": int(header["format"]), "progress": progress}
        return Progress.model_validate(
            CHECKPOINT_FORMAT.migrate_document(document, path, _REMEDY)["progress"]
        )
    except InputError:
        raise
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        cause = error if isinstance(error, OSError | SafetensorError) else "its header is damaged"
        raise InputError(f"The checkpoint '{path}' cannot be read ({cause}). {_REMEDY}") from None


def read_checkpoint(run_directory: Path) -> Checkpoint:
    """Read the checkpoint in `run_directory`."""
    progress = read_progress(run_directory)
    arrays = read_tensor_file(run_directory / CHECKPOINT_FILE, "np")
    model, best_model = arrays.pop("model"), arrays.pop("best_model", None)
    state = {name.removeprefix(_STATE_PREFIX): values for name, values in arrays.items()}
    return Checkpoint(progress, model, best_model, state)
