"""The memory estimate that a simulation's resource allocation and a site's policy share."""

GIGABYTE = 1e9
PROCESS_BYTES = 0.8 * GIGABYTE  # Python and torch.


def estimate_training_bytes(batch_size: int, image_size: int) -> float:
    """Return an upper estimate of the bytes of the weights, optimiser state and activations.

    A batch has `batch_size` slices, each `image_size` pixels on a side.
    """
    return GIGABYTE * (0.3 + 0.1 * batch_size * (image_size / 256) ** 2)
