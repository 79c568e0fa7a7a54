"""Running a model for many agents at once. It imports no Ray and, for ONNX, no torch."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from covey.actors.noise import ConstantNoise, FastNormalNoise, NoiseSource, NormalNoise
from covey.actors.serving.batches import Id, answer, served_outputs
from covey.actors.serving.model import EPSILON, Model, Specs, WithNoise
from covey.actors.serving.onnx_model import OnnxModel
from covey.actors.serving.wrappers import MemoryTracker, NoiseInjector, Wrapper
from covey.common.errors import ConfigError
from covey.common.settings import parse_count
from covey.common.state import Columns

if TYPE_CHECKING:
    from covey.learners.trained import TrainedPolicy

__all__ = [
    "ConstantNoise",
    "FastNormalNoise",
    "Inferer",
    "MemoryTracker",
    "NoiseInjector",
    "NoiseSource",
    "NormalNoise",
    "Wrapper",
]


class Inferer:
    """Answers many agents by id, in batches of up to `batch_size`.

    Args:
        model: An ONNX file or its bytes; or, run by torch, a `TrainedPolicy`, a run or a `.safetensors` file.
        stochastic: Give a policy that torch runs the input `epsilon`, as export does. By default, a policy
            that is better when it samples draws its own noise, from `seed`. False makes it greedy.
        trust: As for `covey.load_policy`. It also holds for `swap`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | TrainedPolicy,
        *,
        batch_size: int = 256,
        stochastic: bool | None = None,
        trust: bool = False,
        seed: int = 0,
    ) -> None:
        if isinstance(batch_size, bool) or not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ConfigError(f"batch_size is a whole number of at least 1, not {batch_size!r}.")
        self._stochastic, self._trust = stochastic, trust
        self._noise = NormalNoise(parse_count(seed, "seed is a whole number of at least 0"))
        self._model = _open(model, stochastic, self._noise, trust)
        if stochastic and EPSILON not in self._model.inputs:
            raise ConfigError(f"The model has no input '{EPSILON}'. Export it with stochastic.")
        self._most_rows = int(batch_size)
        self._agents: set[Hashable] = set()

    @property
    def inputs(self) -> Specs:
        """What each agent must give: by name, the `shape` without the batch axis, and the `dtype`."""
        return dict(self._model.inputs)

    @property
    def raw_inputs(self) -> Specs:
        """All of the model's inputs. A wrapper hides none of these."""
        return self.inputs

    @property
    def outputs(self) -> Specs:
        return served_outputs(self._model)

    @property
    def batch_size(self) -> int:
        """The most agents in one run of the model: as was set, or less if the model's batch is fixed."""
        return min(self._most_rows, self._model.rows or self._most_rows)

    @property
    def agents(self) -> frozenset[Hashable]:
        """Those that have begun and not ended."""
        return frozenset(self._agents)

    def begin_agent(self, agent: Hashable) -> None:
        """For wrappers that keep something per agent. `infer` itself answers any id."""
        if agent in self._agents:
            raise ConfigError(f"Agent {agent!r} has already begun. End it first, or use another id.")
        self._agents.add(agent)

    def end_agent(self, agent: Hashable) -> None:
        if agent not in self._agents:
            raise ConfigError(f"Agent {agent!r} cannot end, since it has not begun or has already ended.")
        self._agents.remove(agent)

    def infer(self, observations: Mapping[Id, Mapping[str, Any]]) -> dict[Id, Columns]:
        """From `{id: {input: value}}` to `{id: {output: value}}`. Nested dicts stand for dotted names."""
        return answer(self._model, observations, self.batch_size)

    def swap(self, model: str | os.PathLike[str] | bytes | TrainedPolicy) -> None:
        """Go on with another model of the same inputs and outputs. If that fails, the old one stays."""
        new = _open(model, EPSILON in self.inputs or self._stochastic, self._noise, self._trust)
        for kind, ours, theirs in (
            ("input", self.inputs, new.inputs),
            ("output", self.outputs, served_outputs(new)),
        ):
            for name in (*ours, *theirs):
                if ours.get(name) != theirs.get(name):
                    raise ConfigError(
                        f"The new model does not fit: its {kind} '{name}' is {theirs.get(name, 'absent')}, "
                        f"and was {ours.get(name, 'absent')}. Make a new Inferer for it."
                    )
        self._model = new


def _open(model: Any, stochastic: bool | None, noise: NoiseSource, trust: bool) -> Model:
    if isinstance(model, bytes):
        return _open_onnx(model, stochastic, noise)
    if isinstance(model, str | os.PathLike):
        location = os.fspath(model)
        path = Path(location).expanduser()
        if "://" not in location and not path.exists():
            raise ConfigError(f"There is no file or run {location}.")
        if path.is_file() and path.suffix != ".safetensors":
            return _open_onnx(str(path), stochastic, noise)
    return _open_policy(model, stochastic, noise, trust)


def _open_onnx(source: str | bytes, stochastic: bool | None, noise: NoiseSource) -> Model:
    model = OnnxModel(source)
    if stochastic or not model.samples_unasked:
        return model
    return WithNoise(model, noise if stochastic is None else ConstantNoise.zeros())


def _open_policy(policy: Any, stochastic: bool | None, noise: NoiseSource, trust: bool) -> Model:
    from covey.actors.serving.graph import PolicyGraph
    from covey.api import load_policy
    from covey.learners.trained import TrainedPolicy

    if isinstance(policy, str | os.PathLike):
        policy = load_policy(policy, trust=trust)
    if not isinstance(policy, TrainedPolicy):
        raise ConfigError(
            f"A model is a path, the bytes of an ONNX file or a TrainedPolicy, not a {type(policy).__name__}."
        )
    if stochastic is None and policy.stochastic:
        return WithNoise(PolicyGraph(policy._module, True), noise)
    return PolicyGraph(policy._module, bool(stochastic))
