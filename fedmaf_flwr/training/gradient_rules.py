"""The two points at which a federated method can change a training step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The server imports this module, and does not otherwise need torch.
    from torch import Tensor, nn

    from fedmaf_flwr.data.slices import Batch
    from fedmaf_flwr.model.network import NetworkOutput


class GradientRule:
    """The default rule, which leaves the loss and the gradients unchanged."""

    @property
    def has_loss_term(self) -> bool:
        return type(self).compute_loss_term is not GradientRule.compute_loss_term

    def compute_loss_term(
        self, network: "nn.Module", batch: "Batch", output: "NetworkOutput"
    ) -> "Tensor | None":
        """Return a scalar to add to the loss of `batch`, given the `output` of `network`."""
        return None

    def adjust_gradients(
        self, parameters: "Sequence[Tensor]", gradients: "Sequence[Tensor]"
    ) -> None:
        """Modify the `gradients` of `parameters` in place, just before the optimizer's step."""
