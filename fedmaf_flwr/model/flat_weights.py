"""Conversion between a network's tensors and one flat float32 array."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedmaf_flwr.model.layout import KINDS, Branch, FlatWeights, Kind, Layout, TensorSpec

_BRANCH_BY_PREFIX: dict[str, Branch] = {
    "encoder.": "image",
    "metadata.mlp.": "metadata",
    "metadata.null": "null",
}


def get_trainable_parameters(network: nn.Module) -> list[Tensor]:
    """Return the parameters of `network` that require a gradient, in layout order."""
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def get_named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `network`, not copies of them, in layout order."""
    tensors = network.state_dict(keep_vars=True).items()
    return dict(sorted(tensors, key=lambda item: KINDS.index(_get_kind(*item))))


def describe_layout(network: nn.Module) -> Layout:
    """Return the name, shape, branch and kind of each tensor of `network`."""
    entries = (
        TensorSpec(
            name=name,
            shape=tuple(tensor.shape),
            branch=_get_branch(name),
            kind=_get_kind(name, tensor),
        )
        for name, tensor in get_named_tensors(network).items()
    )
    return Layout(entries=tuple(entries))


def split_flat_weights(weights: FlatWeights, templates: Sequence[Tensor]) -> list[Tensor]:
    """Return views of `weights` with the shapes and device of `templates`, in one transfer."""
    with warnings.catch_warnings():
        # An array from a message is read-only, and callers only read the views.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        flat_tensor = torch.from_numpy(weights).to(templates[0].device)
    chunks = flat_tensor.split([template.numel() for template in templates])
    return [chunk.view(template.shape) for chunk, template in zip(chunks, templates, strict=True)]


def copy_as_tensors(weights: FlatWeights, templates: Sequence[Tensor]) -> list[Tensor]:
    """Copy `weights` into new tensors with the shapes, device and memory format of `templates`."""
    views = split_flat_weights(weights, templates)
    return [
        torch.empty_like(template).copy_(view)
        for template, view in zip(templates, views, strict=True)
    ]


@torch.no_grad()
def flatten_tensors(tensors: Sequence[Tensor]) -> FlatWeights:
    """Copy `tensors`, each in row-major order, into one float32 array on the host."""
    sizes = [tensor.numel() for tensor in tensors]
    flat_tensor = torch.empty(sum(sizes), dtype=torch.float32, device=tensors[0].device)
    for chunk, tensor in zip(flat_tensor.split(sizes), tensors, strict=True):
        chunk.view(tensor.shape).copy_(tensor)
    return np.asarray(flat_tensor.cpu().numpy())


def get_weights(network: nn.Module) -> FlatWeights:
    """Return a flat copy of the parameters and buffers of `network`."""
    return flatten_tensors(list(get_named_tensors(network).values()))


@torch.no_grad()
def set_weights(network: nn.Module, weights: FlatWeights) -> None:
    """Copy the flat array `weights` into the parameters and buffers of `network`."""
    tensors = list(get_named_tensors(network).values())
    for tensor, values in zip(tensors, split_flat_weights(weights, tensors), strict=True):
        tensor.copy_(values)


def _get_kind(name: str, tensor: Tensor) -> Kind:
    if name.startswith("frozen."):
        return "frozen"
    if isinstance(tensor, nn.Parameter):
        return "parameter"
    return "statistic" if tensor.is_floating_point() else "counter"


def _get_branch(name: str) -> Branch:
    matches = (branch for prefix, branch in _BRANCH_BY_PREFIX.items() if name.startswith(prefix))
    return next(matches, "shared")
