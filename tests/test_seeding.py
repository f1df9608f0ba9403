import hashlib

import numpy as np

from fedmaf_flwr.seeding import derive_seed


def test_derive_seed_python_or_numpy_scalars_gives_released_value():
    # Stored runs and published splits depend on this hash.
    expected = int.from_bytes(hashlib.sha256(b"(3, 'fold', 1)").digest()[:8], "little")
    assert derive_seed(3, "fold", 1) == expected
    assert derive_seed(np.int64(3), np.str_("fold"), np.int32(1)) == expected
