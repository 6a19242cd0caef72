import numpy as np
import pytest
import torch


class TestLayer:
    @pytest.mark.parametrize("name", ["a<b", "[1]", ""])
    def test_params(self, tensor_snapshot, name):
        assert np.arange(2000) + len(name) == tensor_snapshot


def test_forms(tensor_snapshot):
    assert tensor_snapshot == np.ma.array([1.0, 2.0])
    assert {"half": torch.ones(3).bfloat16(), "more": (1, 2.5j)} == tensor_snapshot
    assert torch.eye(2).to_sparse() == tensor_snapshot("sparse", per_arch=True)
