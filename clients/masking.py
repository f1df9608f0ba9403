"""A site's half of a masked round. Its state is on disk, so any process can serve the next step."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from flwr.app import RecordDict
from pydantic import TypeAdapter
from safetensors.numpy import save_file

from clients.site import Site, get_cached_layout, get_cached_network
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import Reply, Request
from fedmaf_flwr.federation.site_info import AvailableLabels
from fedmaf_flwr.model.layout import FlatWeights, Layout
from fedmaf_flwr.networking.rejection import RequestRejectedError
from fedmaf_flwr.privacy.secure_aggregation.messages import (
    UPDATE_GROUP,
    MaskInputRequest,
    ProtocolError,
    ShareKeysRequest,
    SignSurvivorsRequest,
    StepReply,
    StepRequest,
    Weights,
)
from fedmaf_flwr.privacy.secure_aggregation.participant import Participant, Session
from fedmaf_flwr.privacy.secure_aggregation.primitives import RingArray
from fedmaf_flwr.server.masked_inputs import (
    HISTOGRAMS,
    SUMMARY_PREFIX,
    create_zero_inputs,
    encode_histograms,
    get_encoding,
    iterate_segments,
    serialize_input,
)
from fedmaf_flwr.storage.files import write_atomically, write_text
from fedmaf_flwr.storage.tensors import read_tensor_file

# A small summary, such as an attention map, sets the site's weight and so is not masked.
_MAX_UNMASKED_VALUES = 1024
_WEIGHTS = TypeAdapter(Weights)
_logger = logging.getLogger("fedmaf.site")


@dataclass(frozen=True)
class MaskingClient:
    """Serves one `request` of a masked round at `site`."""

    site: Site
    request: Request

    def withhold_results(self, reply: Reply, arrays: Mapping[str, FlatWeights]) -> Reply:
        """Store the update and the histograms in `reply`, and return it with new keys instead.

        `arrays` are those of the request.
        """
        layout, inputs, groups, summaries = self._layout, {}, [], dict(reply.arrays)
        if (model := summaries.pop("model", None)) is not None:
            for name, span in (
                ("parameters", layout.parameters),
                ("statistics", layout.statistics),
            ):
                inputs[name] = model[span] - arrays["model"][span]
            for name in [
                name for name in summaries if len(summaries[name]) == layout.parameters.stop
            ]:
                inputs[SUMMARY_PREFIX + name] = summaries.pop(name)
            _validate_update(inputs, layout.get_variances(model))
            groups = self._list_trained_groups()
        if sum(map(len, summaries.values())) > _MAX_UNMASKED_VALUES:
            raise RequestRejectedError("summaries")
        stored_inputs: dict[str, FlatWeights | RingArray] = dict(inputs)
        if reply.report.validation:
            stored_inputs[HISTOGRAMS] = encode_histograms(reply.report.validation)
        context, instruction = self._compute_digests(arrays)
        pin_path = self._get_pin_path(context)
        pinned_weights = (
            _WEIGHTS.validate_json(pin_path.read_bytes()) if pin_path.exists() else None
        )
        session = self._participant.advertise_keys(
            self.request.site, context, instruction, groups, pinned_weights
        )
        for stale_path in self._directory.glob("input-*"):
            stale_path.unlink()
        with write_atomically(self._get_input_path(session)) as temporary_path:
            save_file(stored_inputs, temporary_path)
        self._write_session(session)
        report = reply.report.model_copy(update={"advertisement": session.advertisement})
        return Reply(report, summaries)

    def answer_step(self, step: StepRequest) -> RecordDict:
        """Return the reply to a `step` of the protocol. Raises RequestRejectedError."""
        try:
            session = Session.model_validate_json((self._directory / "session.json").read_bytes())
            session, reply, inputs = self._run_step(session, step)
        except FileNotFoundError:
            raise RequestRejectedError("state") from None
        except ProtocolError as error:
            _logger.warning("Secure aggregation was refused: %s.", error)
            raise RequestRejectedError(error.violation) from None
        self._write_session(session)
        arrays = {name: serialize_input(values) for name, values in inputs.items()}
        return protocol.build_content(reply.model_dump_json(exclude_defaults=True), arrays)

    def _run_step(
        self, session: Session, step: StepRequest
    ) -> tuple[Session, StepReply, dict[str, RingArray]]:
        participant, view = self._participant, session.view
        if isinstance(step, ShareKeysRequest):
            return *participant.share_keys(session, step), {}
        if view is None:
            raise ProtocolError("masking protocol", "the keys have not been shared")
        if isinstance(step, MaskInputRequest):
            inputs = self._encode_inputs(session, view)
            return participant.mask_input(session, step, [*inputs.values()]), StepReply(), inputs
        if isinstance(step, SignSurvivorsRequest):
            return *participant.sign_survivors(session, step), {}
        reply = participant.reveal_shares(session, step)
        if view.weights:  # A second sum of this round, with other weights, would isolate an update.
            pin = _WEIGHTS.dump_json(view.select_weights(session.survivors or ()))
            write_text(self._get_pin_path(session.advertisement.context), pin.decode())
        self._get_input_path(session).unlink(missing_ok=True)
        return session, reply, {}

    def _list_trained_groups(self) -> list[str]:
        counts, labels = self.site.counts, AvailableLabels.from_scans(self.site.scans.train)
        is_trained = dict(labels) | {
            "null": counts.metadata_slices < counts.slices
            or self.request.recipe.metadata_dropout > 0
        }
        groups = {
            UPDATE_GROUP,
            *(group for _, group in iterate_segments(self._layout, "parameters")),
        }
        return sorted(
            group
            for group in groups
            if all(is_trained.get(name, True) for name in group.split("/"))
        )

    def _compute_digests(self, arrays: Mapping[str, FlatWeights]) -> tuple[bytes, bytes]:
        """Hash what every site must have received, and what every training site must have."""
        context, instruction = (
            hashlib.sha256(self.request.model_dump_json(include=fields).encode())
            for fields in ({"round", "seed", "recipe"}, {"rule", "options", "summaries"})
        )
        for name in sorted(arrays):
            (context if name == "model" else instruction).update(arrays[name].data)
        return context.digest(), instruction.digest()

    def _encode_inputs(self, session: Session, view: ShareKeysRequest) -> dict[str, RingArray]:
        stored = read_tensor_file(self._get_input_path(session), "np")
        inputs = create_zero_inputs(self._layout, view)
        for name in inputs.keys() & stored.keys():
            for span, group in iterate_segments(self._layout, name):
                if weight := view.weights.get(group, {}).get(session.site):
                    inputs[name][span] = get_encoding(name).encode_values(
                        stored[name][span], weight
                    )
            if name == HISTOGRAMS:  # The server chose a width that holds every declared slice.
                inputs[name][:] = stored[name]
        return inputs

    def _write_session(self, session: Session) -> None:
        write_text(self._directory / "session.json", session.model_dump_json())

    def _get_input_path(self, session: Session) -> Path:
        """Named by the key of `session` and the network, so that a mask covers only one encoding.

        A step with another network would apply the same key stream to another layout.
        """
        network = self.request.recipe.network.model_dump_json().encode()
        digest = hashlib.sha256(session.advertisement.mask_key + network).hexdigest()
        return self._directory / f"input-{digest}.safetensors"

    def _get_pin_path(self, context: bytes) -> Path:
        return self._directory / f"weights-{context.hex()}.json"

    @property
    def _directory(self) -> Path:
        assert self.site.state_directory is not None
        return self.site.state_directory / "masking"

    @property
    def _participant(self) -> Participant:
        assert self.site.participant is not None
        return self.site.participant

    @property
    def _layout(self) -> Layout:
        return get_cached_layout(get_cached_network(self.request.recipe.network, self.site.device))


def _validate_update(inputs: Mapping[str, FlatWeights], variances: FlatWeights) -> None:
    """The server cannot validate a masked update, so the site validates its own."""
    for name, values in inputs.items():
        try:
            get_encoding(name).check_range(values)
        except OverflowError as error:
            _logger.warning("The update's %s cannot be encoded: %s.", name, error)
            raise RequestRejectedError("range") from None
    if (variances < 0).any():
        raise RequestRejectedError("range")
