"""Large linear layers through oneDNN, for the learner's passes that are not compiled."""

from typing import Any

import torch
from torch import Tensor, nn

from covey.learners.update.compiling.rewrites import has_onednn, is_large
from covey.learners.update.torch_internals import onednn_product


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return onednn_product(inputs, weight.t(), bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (inputs, weight), (gradient,), wanted = context.saved_tensors, gradients, context.needs_input_grad
        product: Any = torch.mm if torch.is_grad_enabled() else onednn_product  # For a second derivative.
        return (
            product(gradient, weight) if wanted[0] else None,
            product(gradient.t().contiguous(), inputs) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # oneDNN takes a millisecond over each new shape, and an odd number of rows seldom comes again.
        is_worth_it = len(input) % 32 == 0 and is_large(input, self.out_features)
        if is_worth_it and not torch.overrides.has_torch_function((input,)):  # A trace has its own rewrites.
            return _Affine.apply(input, self.weight, self.bias)  # type: ignore[no-any-return, no-untyped-call]
        return nn.functional.linear(input, self.weight, self.bias)


def use_onednn(network: nn.Module) -> None:
    """For covey's own layers and losses, since `torch.func` cannot transform these."""
    for layer in network.modules() if has_onednn() else ():
        if type(layer) is nn.Linear and layer.weight.is_cpu:
            layer.__class__ = _Linear
