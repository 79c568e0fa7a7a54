"""Wrappers that stand in for an inferer, such as those that fill an input with noise or with memory."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import numpy as np

from covey.actors.noise import NoiseSource, NormalNoise
from covey.actors.serving.batches import Id, require_named
from covey.actors.serving.model import EPSILON, Specs
from covey.common.errors import ConfigError, suggest
from covey.common.seeding import derive_seed
from covey.common.state import Array, Columns


class InfererLike(Protocol):
    @property
    def inputs(self) -> Specs: ...

    @property
    def raw_inputs(self) -> Specs: ...

    @property
    def outputs(self) -> Specs: ...

    @property
    def batch_size(self) -> int: ...

    @property
    def agents(self) -> frozenset[Hashable]: ...

    def begin_agent(self, agent: Hashable) -> None: ...

    def end_agent(self, agent: Hashable) -> None: ...

    def infer(self, observations: Mapping[Id, Mapping[str, Any]]) -> dict[Id, Columns]: ...

    def swap(self, model: Any) -> None: ...


class Wrapper:
    """Passes everything on to `inner`, an `Inferer` or another wrapper. Subclass it to change a part."""

    def __init__(self, inner: InfererLike) -> None:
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

    def __init__(self, inner: InfererLike, name: str, noise: NoiseSource | None = None) -> None:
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

    def __init__(self, inner: InfererLike, pairs: Mapping[str, str] | None = None) -> None:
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


def _find_pairs(inner: InfererLike) -> dict[str, str]:
    return {
        name: output
        for name in inner.inputs
        for output in (f"{name.removesuffix('_in')}_out", f"next_{name}")
        if output in inner.outputs
    }


def _blank_memory(inner: InfererLike, name: str, output: str) -> Array:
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
