"""Between agents, each with its named values, and a model's batches."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from covey.actors.serving.model import Model, Specs, TensorSpec
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK, Choices
from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError, suggest
from covey.common.state import Array, Columns

Id = TypeVar("Id", bound=Hashable)


def served_outputs(model: Model) -> Specs:
    """A policy's action is served in its space's own dtype, ready for `env.step`."""
    outputs = dict(model.outputs)
    for part in model.spaces.actions.parts if model.spaces else ():
        if part.name in outputs:
            outputs[part.name] = outputs[part.name]._replace(dtype=np.dtype(part.actions.space.dtype))
    return outputs


def require_named(agent: Hashable, given: Any, inputs: Specs) -> None:
    if not isinstance(given, Mapping):
        raise ConfigError(
            f"Agent {agent!r} has a {type(given).__name__}. Give a dict by input name: {', '.join(inputs)}."
        )


def answer(model: Model, observations: Mapping[Id, Mapping[str, Any]], batch_size: int) -> dict[Id, Columns]:
    """Each agent's outputs, in the order asked."""
    alike: dict[tuple[Any, ...], dict[Id, Columns]] = {}  # Free axes can give agents different shapes.
    for agent, given in observations.items():
        require_named(agent, given, model.inputs)
        try:
            row = _read(model, given)
        except BadValue as bad:
            raise _blame(agent, bad) from None
        alike.setdefault(tuple(value.shape for value in row.values()), {})[agent] = row
    answers: dict[Id, Columns] = {}
    for rows in alike.values():
        agents = list(rows)
        for first in range(0, len(agents), batch_size):
            answers |= _run(model, {agent: rows[agent] for agent in agents[first : first + batch_size]})
    return {agent: answers[agent] for agent in observations}


def _blame(agent: Hashable, bad: BadValue) -> ConfigError:
    ending = "" if bad.problem.endswith((".", "?")) else "."
    return ConfigError(f"For agent {agent!r}, the input '{bad.field}' {bad.problem}{ending}")


def _read(model: Model, given: Mapping[str, Any]) -> Columns:
    values: dict[str, Any] = {}
    # An observation may come with the critic's entries, which the model has no input for.
    known = {*model.inputs, *(model.spaces.parts if model.spaces else ())}
    for key, nested in given.items():
        for name, value in _leaves(key, nested, known, model.inputs):
            if name in values:
                raise BadValue(name, "is given twice")
            values[name] = value
    if missing := [name for name in model.inputs if name not in values]:
        raise BadValue(missing[0], "is missing")
    if model.spaces is not None and MASK in values:
        choices = model.spaces.choices
        values[MASK] = choices.write_mask(choices.read_mask(values[MASK]))
    return {name: _as_array(name, values[name], spec) for name, spec in model.inputs.items()}


def _leaves(name: str, value: Any, known: set[str], inputs: Specs) -> Iterator[tuple[str, Any]]:
    """Dicts and tuples stand for dotted names, so that an observation can come as its env gives it."""
    if name in known:
        yield name, value
    elif isinstance(value, Mapping | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}", child, known, inputs)
    elif not isinstance(value, np.ndarray) or value.size:  # A policy has no input for an empty Box.
        raise BadValue(name, f"is unknown. The model has: {', '.join(inputs)}.{suggest(str(name), inputs)}")


def _as_array(name: str, value: Any, spec: TensorSpec) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadValue(name, f"is ragged, but the model takes shape {spec.shape}") from None
    if array.dtype.kind not in "biuf":
        raise BadValue(name, f"is not numeric: {value!r:.60}")
    if not spec.fits(array.shape):
        raise BadValue(name, f"has shape {array.shape}, but the model takes {spec.shape}")
    if array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(spec.dtype)
    if spec.dtype.kind != "f" and (changed := cast != array).any():
        raise BadValue(name, f"holds {array[changed][0]}, which the model's {spec.dtype} cannot hold")
    return cast


def _check(spaces: Spaces, batch: Columns) -> None:
    for name, part in spaces.parts.items():
        if name not in batch:
            continue
        if part.sizes is not None and (broken := batch[name] != batch[name].round()).any():
            raise BadValue(name, "is not a whole number", int(np.argwhere(broken)[0, 0]))
        part.check(batch[name])
    for own in spaces.actions.parts if MASK in batch else ():
        if isinstance(own.actions, Choices) and not own.actions.has_bits:
            own.actions.check_masks(batch[MASK][:, own.entries] > 0)


def _run(model: Model, rows: Mapping[Id, Columns]) -> dict[Id, Columns]:
    agents, filled = list(rows), list(rows.values())
    filled += filled[-1:] * ((model.rows or 0) - len(filled))  # A fixed batch size needs every row.
    batch = {name: np.array([row[name] for row in filled]) for name in model.inputs}
    if model.spaces is not None:
        try:
            _check(model.spaces, batch)
        except BadValue as bad:
            raise _blame(agents[bad.row or 0], bad) from None
    results = model.run(batch)
    for name, spec in served_outputs(model).items():
        if results[name].shape[:1] != (len(filled),):
            raise ConfigError(
                f"The first axis of every output must be the batch, but for {len(filled)} rows '{name}' "
                f"has shape {results[name].shape}."
            )
        results[name] = results[name].astype(spec.dtype, copy=False)
    return {
        agent: {name: column[index] for name, column in results.items()} for index, agent in enumerate(agents)
    }
