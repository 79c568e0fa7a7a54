"""The update step, which every algorithm's loss goes through: backward, clipping and Adam."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.policy import Policy, Tensors
from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError, TrainingError
from covey.common.metrics import Tally
from covey.common.state import Array, State
from covey.learners.algorithm import Algorithm
from covey.learners.losses import Loss
from covey.learners.update.adam import Adam
from covey.learners.update.transfer import upload

MAX_SKIPS_IN_A_ROW = 20
_SAVED = ("mean", "variance", "step")


@dataclass(frozen=True)
class Update:
    """What an `update` metric is given."""

    policy: Policy
    outputs: Tensors
    """What the loss gave besides itself, and `losses/grad_norm`."""


def rows_at_once(spaces: Spaces) -> int:
    """How many observations one pass without gradients takes, so that its memory stays small."""
    return max(1, min(1_024, 2**22 // sum(math.prod(part.encoded_shape) for part in spaces.parts.values())))


def in_passes(function: Callable[[Tensors], Tensor], inputs: Tensors, spaces: Spaces) -> Tensor:
    pieces = zip(*(torch.split(column, rows_at_once(spaces)) for column in inputs.values()), strict=True)
    return torch.cat([function(dict(zip(inputs, piece, strict=True))) for piece in pieces])


class Updater:
    """Adam over one flat vector, of which the policy's parameters are views.

    A step never waits for the device. `finish_round` reads everything back at once.
    """

    def __init__(
        self,
        policy: Policy,
        settings: Algorithm,
        watch: Callable[[Update], None] | None = None,
        compile: bool = False,
    ) -> None:
        self.policy = policy.eval()
        self.rate = settings.learning_rate
        self.updates = 0
        self.skipped = 0
        self._settings, self._watch = settings, watch
        self._parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        if any(parameter.dtype != torch.float32 for parameter in self._parameters):
            raise ConfigError("The network's parameters must all be float32.")
        flat = torch.cat([parameter.detach().reshape(-1) for parameter in self._parameters])
        pieces = torch.split(flat, [parameter.numel() for parameter in self._parameters])
        for parameter, piece in zip(self._parameters, pieces, strict=True):
            parameter.data = piece.view(parameter.shape)
        self.device, self._adam = flat.device, Adam.of(flat)
        self._compiled = None
        if compile:
            from covey.learners.update.compiled import (
                CompiledUpdates,  # Torch's compiler takes seconds to load.
            )

            self._compiled = CompiledUpdates(policy, self._adam, settings, self)
        # Only a user's network can hold dropout or batch norm, and switching modes is not free.
        self._has_modes = settings.network is not None
        self._streak = 0
        self._outputs: list[Tensors] = []

    @property
    def inexact_reason(self) -> str | None:
        """Why the updates are not those of the run left alone, if they are not."""
        return self._compiled.inexact_reason if self._compiled else None

    def upload(self, *groups: Mapping[str, Array]) -> list[Tensors]:
        """Each group of arrays as tensors on the policy's device, all in one transfer."""
        return upload(self.device, *groups)

    def step(self, loss_function: Loss, *batch: Any) -> Tensors:
        """One update on `loss_function(*batch)`. Returns its further outputs."""
        if self._has_modes:
            self.policy.train()
        outputs = self._compiled and self._compiled.step(loss_function, batch, self.rate)
        outputs = outputs or self._step_eagerly(loss_function, batch)
        if self._has_modes:
            self.policy.eval()
        self.updates += 1
        self._outputs.append(outputs)
        if self._watch:
            self._watch(Update(self.policy, outputs))
        return outputs

    def _step_eagerly(self, loss_function: Loss, batch: tuple[Any, ...]) -> Tensors:
        with torch.enable_grad():
            loss, outputs = loss_function(*batch)
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradient = torch._utils._flatten_dense_tensors(gradients)  # type: ignore[no-untyped-call]
        outputs = {name: output.detach() for name, output in outputs.items()}
        outputs["losses/grad_norm"] = self._adam.descend(gradient, self.rate, self._settings)
        return outputs

    def finish_round(self) -> Tally:
        """The logged outputs of the updates that were not skipped. Raises if training has diverged."""
        outputs, self._outputs = self._outputs, []
        if self._compiled:
            self._compiled.finish_round()
        if not outputs:
            return {}
        applied = np.isfinite(torch.stack([output["losses/grad_norm"] for output in outputs]).cpu().numpy())
        self.skipped += int((~applied).sum())
        for was_applied in applied.tolist():
            self._streak = 0 if was_applied else self._streak + 1
            if self._streak >= MAX_SKIPS_IN_A_ROW:
                raise TrainingError(
                    f"The gradient was NaN or infinite in {self._streak} updates in a row, and they were "
                    "skipped. Lower learning_rate, normalize observations and rewards, or check your network."
                )
        kept = [output for output, was_applied in zip(outputs, applied, strict=True) if was_applied]
        tally: Tally = {}
        for name in dict.fromkeys(name for output in kept for name in output if "/" in name):
            values = [output[name] for output in kept if name in output]
            joined = torch.cat(values) if values[0].ndim else torch.stack(values)
            tally[name] = (float(joined.float().mean()) * len(values), len(values))
        return tally

    def get_state(self) -> State:
        adam = {name: getattr(self._adam, name).cpu().numpy().copy() for name in _SAVED}
        counts = {"updates": self.updates, "skipped": self.skipped, "streak": self._streak}
        return adam | counts | ({"compiled": self._compiled.get_state()} if self._compiled else {})

    def set_state(self, state: State) -> None:
        for name in _SAVED:
            getattr(self._adam, name).copy_(torch.tensor(state[name]))
        self.updates, self.skipped, self._streak = state["updates"], state["skipped"], state["streak"]
        if self._compiled and "compiled" in state:
            self._compiled.set_state(state["compiled"])
