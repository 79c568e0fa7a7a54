import copy

import pytest
import torch
from torch import nn

from covey.learners.update import linear
from covey.learners.update.compiling import rewrites

pytestmark = pytest.mark.skipif(not rewrites.has_onednn(), reason="needs AVX-512")


@pytest.mark.parametrize(("rows", "products"), [(128, 5), (127, 0), (32, 0)])
def test_large_layers_give_the_same_values_and_gradients_through_onednn(monkeypatch, rows, products):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(200, 300), nn.Tanh(), nn.Linear(300, 170), nn.Linear(170, 2))
    quick, inputs, calls = copy.deepcopy(plain), torch.randn(rows, 200), []
    linear.use_onednn(quick)
    product = linear.onednn_product
    monkeypatch.setattr(linear, "onednn_product", lambda *given: calls.append(1) or product(*given))

    def results(network):
        outputs = network(inputs)
        return outputs, torch.autograd.grad(outputs.square().mean(), list(network.parameters()))

    torch.testing.assert_close(results(quick), results(plain))
    assert len(calls) == products

    def penalized(network):
        (slope,) = torch.autograd.grad(network(inputs.requires_grad_()).sum(), inputs, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), network[0].weight)

    torch.testing.assert_close(penalized(quick), penalized(plain))
