"""Features of the frozen backbone, computed once for each scan and cached beside its pixels."""

import hashlib
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fedmaf_flwr.config.schema import NetworkSettings, Precision
from fedmaf_flwr.data.cache import ScanCache
from fedmaf_flwr.data.slices import Batch, SliceSet
from fedmaf_flwr.model.flat_weights import get_weights
from fedmaf_flwr.model.head_network import FrozenFeatureExtractor
from fedmaf_flwr.scans.cohort import Scan
from fedmaf_flwr.storage.files import write_atomically
from fedmaf_flwr.storage.tensors import read_tensor_file
from fedmaf_flwr.training.device import disable_tf32, enable_mixed_precision

# Increment it whenever the computation in FrozenFeatureExtractor changes.
FEATURES_FORMAT = 1
_BATCH_SIZE = 16


def compute_features_key(extractor: FrozenFeatureExtractor, precision: Precision) -> str:
    """Return the file extension of the features that `extractor` computes in `precision`."""
    digest = hashlib.sha256(get_weights(extractor).data).hexdigest()
    return f"features-v{FEATURES_FORMAT}-{precision}-{digest[:16]}"


class FeatureSet(SliceSet):
    """A SliceSet whose batches hold the output of `extractor` in place of images."""

    augmentable = False

    def __init__(
        self,
        scans: Sequence[Scan],
        cache: ScanCache,
        settings: NetworkSettings,
        extractor: FrozenFeatureExtractor,
        precision: Precision,
    ) -> None:
        super().__init__(scans, cache, settings, extractor.centre.device)
        key, scan_features = compute_features_key(extractor, precision), []
        for scan, rows in zip(scans, self.scan_rows, strict=True):
            path = cache.get_path(scan).with_suffix(f".{key}")
            try:
                features = read_tensor_file(path, "pt")["features"]
            except (OSError, SafetensorError):
                features = self._compute_features(rows, extractor, precision)
                with write_atomically(path) as temporary_path:
                    save_file({"features": features}, temporary_path)
            scan_features.append(features)
        self.features = torch.cat(scan_features)

    def build_batch(self, rows: Sequence[int]) -> Batch:
        """Return the features and labels of the slices at `rows`, with no masks."""
        empty = torch.empty(0, dtype=torch.long, device=self.device)
        features = self._move_to_device(self.features[list(rows)])
        return self._attach_labels(rows, features, empty, empty)

    def _compute_features(
        self, rows: range, extractor: FrozenFeatureExtractor, precision: Precision
    ) -> Tensor:
        """`rows` are those of one scan, so its features do not depend on other patients."""
        starts = range(0, len(rows), _BATCH_SIZE)
        batches = (SliceSet.build_batch(self, rows[start:][:_BATCH_SIZE]) for start in starts)
        with disable_tf32(), enable_mixed_precision(self.device, precision):
            return torch.cat([extractor(batch.images) for batch in batches]).cpu()
