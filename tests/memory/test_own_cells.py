"""What a user's cell may do, and what it is told if it does something else."""

import pytest
import torch
from torch import nn

from covey import ConfigError
from covey.actors.policies.memory.cells import UserCell


def cell_that(ends_with=torch.tanh, layer=nn.Linear):
    class Cell(nn.Module):
        def __init__(self, inputs, size):
            super().__init__()
            self.mix = layer(inputs + size, size)

        def forward(self, inputs, state):
            return ends_with(self.mix(torch.cat([inputs, state], 1)))

    return Cell


def unregistered(inputs, size):
    weight = torch.randn(inputs, size)
    return lambda values: values @ weight


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (cell_that(layer=unregistered), "Two copies of the memory's cell"),
        (cell_that(torch.squeeze), r"shapes \(1, 3\) and \(1, 4\).*It returned \(4,\)"),
        (cell_that(torch.Tensor.double), "not torch.float64"),
        (cell_that(lambda values: values[5]), "It raised: index 5"),
        (lambda size: None, r"the input's width and memory_size, here \(3, 4\)"),
    ],
)
def test_a_cell_that_cannot_work_is_refused(factory, message):
    with pytest.raises(ConfigError, match=message):
        UserCell(factory, 3, 4)


def test_a_cell_may_be_lazy_noisy_and_partly_frozen():
    def layers(_, size):
        return nn.Sequential(nn.LazyLinear(size), nn.BatchNorm1d(size), nn.Dropout().eval())

    mix = UserCell(cell_that(lambda values: values + torch.randn_like(values), layers), 3, 4).module.mix
    assert mix[0].weight.shape == (4, 7) and not mix[1].num_batches_tracked
    assert [layer.training for layer in mix] == [True, True, False]
