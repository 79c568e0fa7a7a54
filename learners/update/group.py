"""A group of parameters with its own Adam state, and the eager update of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.policies.policy import Tensors
from covey.common.errors import ConfigError, TrainingError
from covey.common.metrics import Tally
from covey.common.state import State
from covey.learners.algorithm import Algorithm
from covey.learners.losses import Loss
from covey.learners.update import stages
from covey.learners.update.parts import GRADIENT

POLICY = "policy"
"""The name of the default group."""
GRAD_NORM = "losses/grad_norm"
MAX_SKIPS_IN_A_ROW = 20
_SAVED = ("mean", "variance", "step")


class ParameterGroup:
    """The parameters become views of one flat vector, so that Adam is one operation."""

    def __init__(
        self, name: str, parameters: Sequence[nn.Parameter], settings: Algorithm, device: torch.device
    ) -> None:
        if any(parameter.dtype != torch.float32 for parameter in parameters):
            raise ConfigError("The network's parameters must all be float32.")
        self.name, self.parameters, self.settings = name, list(parameters), settings
        flat = torch.cat([torch.zeros(0, device=device), *(one.detach().reshape(-1) for one in parameters)])
        for parameter, view in zip(parameters, self.views(flat), strict=True):
            parameter.data = view
        self.adam = stages.Adam.of(flat)
        self.updates = self.skipped = self._streak = 0
        self.outputs: list[Tensors] = []
        """Those of this round's updates, in spans of [updates, ...]."""

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of a vector like `adam.weights`."""
        pieces = torch.split(flat, [parameter.numel() for parameter in self.parameters])
        return [piece.view(one.shape) for piece, one in zip(pieces, self.parameters, strict=True)]

    def differentiate(self, loss_function: Loss, batch: tuple[Any, ...]) -> Tensors:
        """The gradient, and the loss's outputs."""
        with torch.enable_grad():
            loss, outputs = loss_function(*batch)
        detached = {name: output.detach() for name, output in outputs.items()}
        return {GRADIENT: stages.gradient(loss, self.parameters), **detached}

    def apply(self, outputs: Tensors, rate: float) -> Tensors:
        """Takes the gradient out of `outputs`."""
        reduced = stages.reduce([outputs.pop(GRADIENT)], self.settings)
        self.adam.apply(reduced, rate, self.settings)
        return outputs | {GRAD_NORM: reduced.norm}

    def finish_round(self) -> Tally:
        """The logged outputs of the updates that were not skipped. Raises if training has diverged."""
        outputs, self.outputs = self.outputs, []
        if not outputs:
            return {}
        applied = np.isfinite(torch.cat([span[GRAD_NORM] for span in outputs]).cpu().numpy())
        self.skipped += int((~applied).sum())
        for was_applied in applied.tolist():
            self._streak = 0 if was_applied else self._streak + 1
            if self._streak >= MAX_SKIPS_IN_A_ROW:
                whose = "" if self.name == POLICY else f" of '{self.name}'"
                raise TrainingError(
                    f"The gradient{whose} was NaN or infinite in {self._streak} updates in a row, and they "
                    "were skipped. Lower learning_rate, normalize observations and rewards, or check your "
                    "network."
                )
        if not applied.all():
            ends = np.cumsum([len(span[GRAD_NORM]) for span in outputs])
            outputs = [
                {name: column[torch.from_numpy(rows)] for name, column in span.items()}
                for span, rows in zip(outputs, np.split(applied, ends[:-1]), strict=True)
                if rows.any()
            ]
        tally: Tally = {}
        for name in dict.fromkeys(name for span in outputs for name in span if "/" in name):
            columns = [span[name] for span in outputs if name in span]
            updates = sum(map(len, columns))
            tag = f"losses/{self.name}_grad_norm" if name == GRAD_NORM and self.name != POLICY else name
            mean = torch.cat([column.reshape(-1) for column in columns]).float().mean()
            tally[tag] = (float(mean) * updates, updates)
        return tally

    def get_state(self) -> State:
        adam = {name: getattr(self.adam, name).cpu().numpy().copy() for name in _SAVED}
        return adam | {"updates": self.updates, "skipped": self.skipped, "streak": self._streak}

    def set_state(self, state: State) -> None:
        for name in _SAVED:
            getattr(self.adam, name).copy_(torch.tensor(state[name]))
        self.updates, self.skipped, self._streak = state["updates"], state["skipped"], state["streak"]
