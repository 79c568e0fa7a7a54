"""Checks a batch of recorded rows, and converts its observations and actions to a policy's form."""

import numpy as np

from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK, ActionPart, Choices
from covey.actors.spaces.encoding import BoxScale, PastItsBounds, encode_choices
from covey.actors.spaces.nesting import dotted
from covey.actors.spaces.observations import BadValue, Part, require
from covey.common.errors import ConfigError
from covey.common.state import Array, Columns
from covey.learners.data import schema
from covey.learners.data.files import ArrowRows
from covey.learners.data.schema import NEXT
from covey.learners.data.trajectories import ListRows

Rows = ArrowRows | ListRows
"""Consecutive rows of a file or trajectory. `numbers` gives a leaf as [rows, *shape], or `BadValue`."""


def transitions(batch: Rows, spaces: Spaces, clip_actions: bool = False) -> Columns:
    """The inputs before and after each step, and its other columns. NaN stands for what was not logged."""
    if spaces.masked and schema.MASKS not in batch.names:
        raise ConfigError(
            f"{batch.where} has no column '{schema.MASKS}', and the actions are masked. "
            "Add it, or pass --no-action-mask."
        )
    try:
        return _transitions(batch, spaces, clip_actions)
    except BadValue as bad:
        clipping = " --clip-actions takes such an action as its bound." * isinstance(bad, PastItsBounds)
        raise ConfigError(
            f"In {batch.where}, row {batch.first_row + (bad.row or 0)}, column '{bad.field}' {bad.problem}. "
            f"Mend the data, or give the spaces that it was recorded in.{clipping}"
        ) from None


def _transitions(batch: Rows, spaces: Spaces, clips: bool) -> Columns:
    rows: Columns = {}
    for name, part in spaces.parts.items():
        rows[name] = _observations(batch, schema.OBS, part)
        rows[NEXT + name] = _observations(batch, schema.NEW_OBS, part)
    rows["reward"] = _finite(batch.numbers(schema.REWARDS), schema.REWARDS, np.float32)
    rows["terminated"] = _flags(batch, schema.TERMINATEDS)
    rows["truncated"] = _flags(batch, schema.TRUNCATEDS)
    rows["episode"] = batch.episodes()
    rows["step"] = _optional(batch, schema.STEP, len(rows["reward"]))
    if spaces.masked:
        rows |= _masks(batch, spaces.choices, rows["terminated"])
    return rows | _actions(batch, spaces, rows.get(MASK), len(rows["reward"]), clips)


def _finite(values: Array, field: str, dtype: type = np.float64) -> Array:
    with np.errstate(over="ignore"):
        require(np.isfinite(values.astype(np.float32, copy=False)), field, "is NaN or infinite", values)
    return values.astype(dtype, copy=False)


def _optional(batch: Rows, column: str, rows: int) -> Array:
    return _finite(batch.numbers(column), column) if column in batch.names else np.full(rows, np.nan)


def _flags(batch: Rows, column: str, shape: tuple[int, ...] = ()) -> Array:
    values = batch.numbers(column, shape)
    require((values == 0) | (values == 1), column, "is neither true nor false", values)
    return values.astype(np.bool_)


def _observations(batch: Rows, column: str, part: Part) -> Array:
    field, values = dotted(column, part.path), batch.numbers(column, part.shape, part.path)
    if part.dtype.kind == "f":
        return _finite(values, field, part.dtype.type)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(part.dtype, copy=False)
    require(cast == values, field, f"does not fit its space's {part.dtype}", values)
    part.check(cast, field)
    return cast


def _masks(batch: Rows, choices: Choices, terminated: Array) -> Columns:
    masks = _flags(batch, schema.MASKS, (choices.size,))
    has_next = schema.NEW_MASKS in batch.names
    next_masks = _flags(batch, schema.NEW_MASKS, (choices.size,)) if has_next else np.ones_like(masks)
    next_masks[terminated] = True
    choices.check_masks(masks, schema.MASKS)
    choices.check_masks(next_masks, schema.NEW_MASKS)
    if not has_next:
        next_masks[~terminated] = False  # No legal action stands for a mask that is not known.
    return {MASK: masks, NEXT + MASK: next_masks}


def _actions(batch: Rows, spaces: Spaces, masks: Array | None, rows: int, clips: bool) -> Columns:
    log_prob, pieces = _optional(batch, schema.LOG_PROB, rows), []
    if not spaces.actions.has_box:
        require(~(log_prob > 1e-4), schema.LOG_PROB, "is above 0, so it is no log-probability", log_prob)
    for part in spaces.actions.parts:
        piece, correction = _action_part(batch, part, masks, clips)
        pieces.append(piece)
        log_prob = log_prob + correction
    return {"action": spaces.actions.join(pieces), "log_prob": log_prob.astype(np.float32)}


def _action_part(
    batch: Rows, part: ActionPart, masks: Array | None, clips: bool
) -> tuple[Array, Array | float]:
    """The actions in a policy's units, and the term that converts the logged log-probability to those."""
    field = dotted(schema.ACTIONS, part.path)
    actions = batch.numbers(schema.ACTIONS, part.shape, part.path)
    flat = _finite(actions, field).reshape(len(actions), -1)
    if isinstance(part.actions, Choices):
        own_masks = None if masks is None else masks[:, part.outputs]
        return encode_choices(part.actions, actions, own_masks, field), 0
    scale = BoxScale(part.actions)
    flat = scale.clipped(flat) if clips else flat
    scale.require_inside(flat, field)
    if schema.UNCLIPPED not in batch.names:
        # The logged density may be of a sample that is lost, and a ratio against it would be wrong.
        return scale.to_policy(flat), np.where(scale.may_be_clipped(flat), np.nan, scale.log_volume)
    field = dotted(schema.UNCLIPPED, part.path)
    samples = _finite(batch.numbers(schema.UNCLIPPED, part.shape, part.path), field).reshape(flat.shape)
    scale.require_origin(samples, flat, field)
    return scale.to_policy(samples), scale.log_volume
