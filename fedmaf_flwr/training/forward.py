"""Forward passes of a network, shared by training and inference."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fedmaf_flwr.config.schema import Precision
from fedmaf_flwr.data.slices import Batch, SliceSet
from fedmaf_flwr.model.network import NetworkOutput
from fedmaf_flwr.training.cuda_graphs import get_graph_cache, supports_graphs
from fedmaf_flwr.training.device import enable_mixed_precision

_INFERENCE_BATCH_SIZE = 16


def run_forward_pass(
    network: nn.Module, batch: Batch, mask_rows: Tensor | None, precision: Precision
) -> NetworkOutput:
    """Run `network` on `batch` in `precision`, with the decoder on `mask_rows` only."""
    with enable_mixed_precision(batch.images.device, precision):
        output: NetworkOutput = network(batch.images, batch.metadata, batch.has_metadata, mask_rows)
    return output


def run_inference(
    network: nn.Module,
    slices: SliceSet,
    rows: range,
    precision: Precision,
    *,
    with_masks: bool = False,
) -> list[NetworkOutput]:
    """Run `network` in evaluation mode on `rows` of `slices`, and return each batch's output.

    The decoder runs only if `with_masks`. Each module's training mode is restored afterwards. The
    forward pass uses `precision`.
    """
    training_modules = [module for module in network.modules() if module.training]
    outputs = []
    try:
        for module in training_modules:
            module.training = False
        with torch.no_grad():
            for start in range(0, len(rows), _INFERENCE_BATCH_SIZE):
                batch = slices.build_batch(rows[start : start + _INFERENCE_BATCH_SIZE])
                outputs.append(_infer_batch(network, batch, precision, with_masks=with_masks))
    finally:
        for module in training_modules:
            module.training = True
    return outputs


def _infer_batch(
    network: nn.Module, batch: Batch, precision: Precision, *, with_masks: bool
) -> NetworkOutput:
    rows = torch.arange(len(batch.images), device=batch.images.device)
    # Inference reads no labels, and without them the shapes depend on the batch size alone.
    batch = replace(batch, mask_rows=rows, masks=rows[:0], bags=())
    if not supports_graphs(network, batch):
        return run_forward_pass(network, batch, rows if with_masks else None, precision)

    def compute_outputs(inputs: Batch) -> list[Tensor]:
        mask_rows = inputs.mask_rows if with_masks else None
        values = vars(run_forward_pass(network, inputs, mask_rows, precision)).values()
        return [inputs.images.new_empty(0) if value is None else value for value in values]

    key = ("inference", precision, with_masks)
    outputs = get_graph_cache(network).run_function(network, key, compute_outputs, batch)
    output = NetworkOutput(*(output.clone() for output in outputs))
    assert output.mask_logits is not None
    return output if output.mask_logits.numel() else replace(output, mask_logits=None)
