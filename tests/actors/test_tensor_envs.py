"""Vector envs that give torch tensors, which NumPy cannot read while they are on a GPU."""

import numpy as np
import pytest
import torch

from tests.gpu.test_on_a_gpu import assert_tensors_teach_as_arrays_do


class Distant(torch.Tensor):
    """Refuses NumPy as a CUDA tensor does."""

    def __array__(self, *args, **kwargs):
        raise TypeError("can't convert cuda:0 device type tensor to numpy.")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize("mask_key", ["action_mask", "legal_actions"])
@pytest.mark.parametrize("kind", [torch.Tensor, Distant])
def test_tensors_teach_as_arrays_do(fresh, kind, mask_key):
    assert_tensors_teach_as_arrays_do(
        fresh, lambda array: torch.tensor(np.array(array)).as_subclass(kind), mask_key
    )
