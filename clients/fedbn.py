"""The client side of FedBN (Li et al., 2021)."""

from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm
from fedmaf_flwr.model.layout import Layout


class FedBNClient(ClientAlgorithm):
    """Keeps the site's own BatchNorm layers: their scale, shift and running statistics."""

    share_normalization: bool

    def select_local_tensors(self, layout: Layout) -> set[str]:
        """Name the tensors of every BatchNorm layer in `layout`."""
        layers = {
            tensor.name.removesuffix(".running_var")
            for tensor, _ in layout.spans("statistic")
            if tensor.name.endswith(".running_var")
        }
        return {
            tensor.name for tensor in layout.entries if tensor.name.rpartition(".")[0] in layers
        }

    def shares_local_tensors(self) -> bool:
        """Return `share_normalization`."""
        return self.share_normalization
