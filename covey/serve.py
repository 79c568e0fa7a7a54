"""Running a model for many agents at once. It imports no Ray and, for ONNX, no torch."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from covey.actors.noise import ConstantNoise, FastNormalNoise, NoiseSource, NormalNoise
from covey.actors.serving.batches import Id, answer, require_named, served_outputs
from covey.actors.serving.model import EPSILON, Model, Specs, WithNoise
from covey.actors.serving.onnx_model import OnnxModel
from covey.common.errors import ConfigError, suggest
from covey.common.seeding import derive_seed
from covey.common.settings import parse_count
from covey.common.state import Array, Columns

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
        self._model = self._open(model, stochastic)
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
        new = self._open(model, EPSILON in self.inputs or self._stochastic)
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

    def _open(self, model: Any, stochastic: bool | None) -> Model:
        if (source := _onnx_source(model)) is None:
            return self._open_policy(model, stochastic)
        onnx = OnnxModel(source)
        if stochastic or not onnx.samples_unasked:
            return onnx
        return WithNoise(onnx, self._noise if stochastic is None else ConstantNoise.zeros())

    def _open_policy(self, policy: Any, stochastic: bool | None) -> Model:
        from covey.actors.serving.graph import PolicyGraph
        from covey.api import load_policy
        from covey.learners.trained import TrainedPolicy

        if isinstance(policy, str | os.PathLike):
            policy = load_policy(policy, trust=self._trust)
        if not isinstance(policy, TrainedPolicy):
            kind = type(policy).__name__
            raise ConfigError(
                f"A model is a path, the bytes of an ONNX file or a TrainedPolicy, not a {kind}."
            )
        if stochastic is None and policy.stochastic:
            return WithNoise(PolicyGraph(policy._module, True), self._noise)
        return PolicyGraph(policy._module, bool(stochastic))


def _onnx_source(model: Any) -> str | bytes | None:
    if not isinstance(model, str | os.PathLike):
        return model if isinstance(model, bytes) else None
    location = os.fspath(model)
    path = Path(location).expanduser()
    if "://" not in location and not path.exists():
        raise ConfigError(f"There is no file or run {location}.")
    return str(path) if path.is_file() and path.suffix != ".safetensors" else None


class Wrapper:
    """Passes everything on to `inner`, an `Inferer` or another wrapper. Subclass it to change a part."""

    def __init__(self, inner: Inferer | Wrapper) -> None:
        if not hasattr(inner, "infer"):
            raise ConfigError(f"A wrapper takes an Inferer or another wrapper, not a {type(inner).__name__}.")
        self.inner = inner

    @property
    def inputs(self) -> Specs:
        return self.inner.inputs

    @property
    def raw_inputs(self) -> Specs:
        return self.inner.raw_inputs

    @property
    def outputs(self) -> Specs:
        return self.inner.outputs

    @property
    def batch_size(self) -> int:
        return self.inner.batch_size

    @property
    def agents(self) -> frozenset[Hashable]:
        return self.inner.agents

    def begin_agent(self, agent: Hashable) -> None:
        self.inner.begin_agent(agent)

    def end_agent(self, agent: Hashable) -> None:
        self.inner.end_agent(agent)

    def infer(self, observations: Mapping[Id, Mapping[str, Any]]) -> dict[Id, Columns]:
        return self.inner.infer(observations)

    def swap(self, model: Any) -> None:
        self.inner.swap(model)


class NoiseInjector(Wrapper):
    """Hides the input `name`, and fills it with fresh noise for every agent on every call.

    Args:
        noise: By default a `NormalNoise` seeded from `name`, so that stacked injectors draw different noise.
    """

    def __init__(self, inner: Inferer | Wrapper, name: str, noise: NoiseSource | None = None) -> None:
        super().__init__(inner)
        if name not in inner.inputs:
            problem = "is already filled by another wrapper" if name in inner.raw_inputs else "is unknown"
            hint = " A policy has it with stochastic=True." if name == EPSILON else ""
            raise ConfigError(
                f"The input '{name}' {problem}. There is: {', '.join(inner.inputs)}."
                + ("" if name in inner.raw_inputs else suggest(name, inner.inputs) or hint)
            )
        spec = inner.inputs[name]
        if None in spec.shape or spec.dtype.kind != "f":
            raise ConfigError(f"Noise needs an input of floats with a fixed shape, and '{name}' is {spec}.")
        if noise is not None and (isinstance(noise, type) or not hasattr(noise, "draw")):
            raise ConfigError(f"noise must be an object with draw(shape), like NormalNoise(1), not {noise}.")
        self.name = name
        self.noise = NormalNoise(derive_seed(0, name)) if noise is None else noise
        self._shape = tuple(size for size in spec.shape if size is not None)

    @property
    def inputs(self) -> Specs:
        return {name: spec for name, spec in self.inner.inputs.items() if name != self.name}

    def infer(self, observations: Mapping[Id, Mapping[str, Any]]) -> dict[Id, Columns]:
        visible = self.inputs
        for agent, given in observations.items():
            require_named(agent, given, visible)
            if self.name in given:
                raise ConfigError(
                    f"For agent {agent!r}, '{self.name}' is filled by a NoiseInjector. Leave it out."
                )
        shape = (len(observations), *self._shape)
        drawn = np.asarray(self.noise.draw(shape))
        if drawn.shape != shape:
            raise ConfigError(
                f"The noise for '{self.name}' has shape {drawn.shape}, but {shape} was asked for."
            )
        rows = zip(observations.items(), drawn, strict=True)
        return self.inner.infer({agent: {**given, self.name: noise} for (agent, given), noise in rows})


class MemoryTracker(Wrapper):
    """Keeps each agent's memory, from zeros at `begin_agent` until `end_agent`, and hides it.

    Args:
        pairs: For each input, the output that gives its next value. By default, `X` goes with `next_X` or
            `X_out`, and `X_in` with `X_out`.
    """

    def __init__(self, inner: Inferer | Wrapper, pairs: Mapping[str, str] | None = None) -> None:
        super().__init__(inner)
        if pairs is not None and not isinstance(pairs, Mapping):
            raise ConfigError(f"pairs gives each input its output, as in {{'h': 'h2'}}, not {pairs!r:.60}.")
        self.pairs = _find_pairs(inner) if pairs is None else dict(pairs)
        if not self.pairs:
            raise ConfigError(
                "No input and output of the model are a pair of memory. Name them, as pairs={'h': 'h2'}. "
                f"The inputs are {', '.join(inner.inputs)}, and the outputs {', '.join(inner.outputs)}."
            )
        self._blank = {name: _blank_memory(inner, name, output) for name, output in self.pairs.items()}
        self._memories = dict.fromkeys(inner.agents, self._blank)

    @property
    def inputs(self) -> Specs:
        return {name: spec for name, spec in self.inner.inputs.items() if name not in self.pairs}

    @property
    def outputs(self) -> Specs:
        return {name: spec for name, spec in self.inner.outputs.items() if name not in self.pairs.values()}

    def begin_agent(self, agent: Hashable) -> None:
        self.inner.begin_agent(agent)
        self._memories[agent] = self._blank

    def end_agent(self, agent: Hashable) -> None:
        self.inner.end_agent(agent)
        self._memories.pop(agent, None)

    def infer(self, observations: Mapping[Id, Mapping[str, Any]]) -> dict[Id, Columns]:
        """If it raises, no agent's memory has changed."""
        visible = self.inputs
        for agent, given in observations.items():
            require_named(agent, given, visible)
            if agent not in self._memories:
                raise ConfigError(f"Agent {agent!r} has no memory. Call this wrapper's begin_agent first.")
            if filled := self.pairs.keys() & given.keys():
                raise ConfigError(
                    f"For agent {agent!r}, '{min(filled)}' is filled by a MemoryTracker. Leave it out."
                )
        answers = self.inner.infer(
            {agent: {**given, **self._memories[agent]} for agent, given in observations.items()}
        )
        memories = {  # Copies, or each would keep its whole batch alive.
            agent: {name: np.array(outputs[output]) for name, output in self.pairs.items()}
            for agent, outputs in answers.items()
        }
        _require_numbers(memories)
        self._memories.update(memories.items())
        hidden = set(self.pairs.values())
        return {
            agent: {name: value for name, value in outputs.items() if name not in hidden}
            for agent, outputs in answers.items()
        }


def _require_numbers(memories: Mapping[Id, Columns]) -> None:
    """One NaN would spoil the rest of an agent's episode."""
    for agent, memory in memories.items():
        for name, values in memory.items():
            if values.dtype.kind == "f" and np.isnan(values).any():
                raise ConfigError(f"For agent {agent!r}, the next '{name}' would be NaN. Check its inputs.")


def _find_pairs(inner: Inferer | Wrapper) -> dict[str, str]:
    return {
        name: output
        for name in inner.inputs
        for output in (f"{name.removesuffix('_in')}_out", f"next_{name}")
        if output in inner.outputs
    }


def _blank_memory(inner: Inferer | Wrapper, name: str, output: str) -> Array:
    for kind, port, ports in (("input", name, inner.inputs), ("output", output, inner.outputs)):
        if port not in ports:
            raise ConfigError(
                f"There is no {kind} '{port}'. There is: {', '.join(ports)}.{suggest(port, ports)}"
            )
    spec, given = inner.inputs[name], inner.outputs[output]
    shape = tuple(size for size in spec.shape if size is not None)
    if None in spec.shape or not given.fits(shape):
        raise ConfigError(
            f"A memory needs an input of a fixed shape and an output that fits it, but '{name}' is "
            f"{spec} and '{output}' is {given}."
        )
    return np.zeros(shape, spec.dtype)
