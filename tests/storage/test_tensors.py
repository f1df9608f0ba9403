import numpy as np
import pytest
from safetensors.numpy import save_file

from fedmaf_flwr.storage.files import write_atomically
from fedmaf_flwr.storage.tensors import read_tensor_file


@pytest.mark.parametrize("framework", ["np", "pt"])
@pytest.mark.parametrize("name", ["plain", "Zürich", "M\udcfcller"], ids=ascii)
def test_read_tensor_file_any_path_returns_written_values(tmp_path, name, framework):
    with write_atomically(path := tmp_path / name / "weights") as temporary_path:
        save_file({"bias": np.arange(3.0)}, temporary_path)
    assert read_tensor_file(path, framework)["bias"].tolist() == [0, 1, 2]
