"""Per-unit gradients of the detection head alone, for private fine-tuning of a trained network."""

import hashlib
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from fedmaf_flwr.config.schema import Precision
from fedmaf_flwr.data.slices import SliceSet
from fedmaf_flwr.training.forward import run_forward_pass

_CLASSIFIER_NAME = "heads.bleed"
_BATCH_SIZE = 16
# The features of a site's slices, and a digest of the frozen tensors that computed them.
_features_by_slices = WeakKeyDictionary[SliceSet, tuple[str, Tensor]]()


class ClassifierGradients:
    """Runs `network` on `slices` once, in `precision`, and then only its detection head."""

    def __init__(self, network: nn.Module, slices: SliceSet, precision: Precision) -> None:
        self.classifier = network.get_submodule(_CLASSIFIER_NAME)
        digest = _compute_frozen_digest(network)
        if _features_by_slices.get(slices, ("",))[0] != digest:
            _features_by_slices[slices] = digest, self._compute_features(network, slices, precision)
        self._features, self._labels = _features_by_slices[slices][1], slices.labels

    def iterate_gradients(self, units: Sequence[Sequence[range]]) -> Iterator[Tensor]:
        """Yield the gradient of the mean cross-entropy over the examples of each of `units`.

        A scan that is labelled as one example has the logit of its highest slice.
        """
        for examples in units:
            features = (self._features[rows.start : rows.stop] for rows in examples)
            logits = torch.stack([self.classifier(example).max() for example in features])
            labels = self._labels[[rows.start for rows in examples]].to(logits)
            loss = binary_cross_entropy_with_logits(logits, labels)
            gradients = torch.autograd.grad(loss, list(self.classifier.parameters()))
            yield torch.cat([gradient.flatten() for gradient in gradients])

    @torch.no_grad()
    def _compute_features(
        self, network: nn.Module, slices: SliceSet, precision: Precision
    ) -> Tensor:
        """Scan by scan, so that no patient's features depend on the other patients."""
        features: list[Tensor] = []
        network.eval()
        with self.classifier.register_forward_pre_hook(
            lambda _, inputs: features.append(inputs[0])
        ):
            for rows in slices.scan_rows:
                for start in range(0, len(rows), _BATCH_SIZE):
                    batch = slices.build_batch(rows[start : start + _BATCH_SIZE])
                    run_forward_pass(network, batch, None, precision)
        return torch.cat(features)


def _compute_frozen_digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in network.state_dict().items():
        if not name.startswith(_CLASSIFIER_NAME):
            digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()
