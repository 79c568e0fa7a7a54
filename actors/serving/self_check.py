"""Whether an exported model acts as its policy does, on made-up observations."""

import numpy as np
import torch
from gymnasium.spaces import Box

from covey.actors.opponents import EPSILON as RANDOM_SHARE
from covey.actors.player import Player
from covey.actors.policies.policy import Policy, to_tensors
from covey.actors.rollout import MEMORY
from covey.actors.serving.graph import PolicyGraph, step_on
from covey.actors.serving.model import EPSILON, NEXT_MEMORY, PREVIOUS_REWARD, VALUE, Model
from covey.actors.spaces.actions import MASK, Choices, Continuous
from covey.actors.spaces.observations import Part
from covey.common.errors import CoveyError
from covey.common.state import Array, Columns

BATCH_SIZES = (1, 7, 32)
TOLERANCE = 1e-3


def trial_inputs(graph: PolicyGraph, rows: int, generator: np.random.Generator) -> Columns:
    policy = graph.policy
    parts = policy.spaces.policy_parts
    inputs = {name: _trial_part(policy, part, rows, generator) for name, part in parts.items()}
    if MASK in graph.inputs:
        leaves = [part.actions for part in policy.spaces.actions.parts]
        masks = [_trial_masks(leaf, rows, generator) for leaf in leaves if isinstance(leaf, Choices)]
        inputs[MASK] = np.concatenate(masks, axis=1)
    if EPSILON in graph.inputs:
        # Further out, Erf in float32 is too coarse for the tolerance.
        inputs[EPSILON] = generator.standard_normal((rows, policy.noise_size)).clip(-3, 3)
    if MEMORY in graph.inputs:
        inputs[MEMORY] = generator.uniform(-1, 1, policy.initial_memory(rows).shape)
    if PREVIOUS_REWARD in graph.inputs:
        inputs[PREVIOUS_REWARD] = generator.standard_normal(rows)
    return {name: column.astype(np.float32) for name, column in inputs.items()}


def _trial_part(policy: Policy, part: Part, rows: int, generator: np.random.Generator) -> Array:
    shape = (rows, *part.shape)
    if part.sizes is not None and part.start is not None:
        return np.asarray(part.start + generator.integers(part.sizes, size=shape))
    space = part.within(policy.spaces.observation_space)
    if not isinstance(space, Box):
        return generator.integers(2, size=shape)
    low, high = (bound.astype(np.float64).clip(-1e30, 1e30) for bound in (space.low, space.high))
    values = generator.standard_normal(shape)
    if (normalizer := policy.normalizers().get(part.name)) is not None:
        values = normalizer.mean.numpy() + np.sqrt(normalizer.variance.numpy()) * values
    else:
        values = np.where(high - low < 1e6, generator.uniform(low, high, shape), values)
    return np.clip(values if part.dtype.kind == "f" else values.round(), low, high)


def _trial_masks(choices: Choices, rows: int, generator: np.random.Generator) -> Array:
    if choices.has_bits:
        return generator.integers(3, size=(rows, len(choices.sizes)))
    masks = generator.random((rows, choices.size)) < 0.5
    one_each = choices.offsets + generator.integers(choices.sizes, size=(rows, len(choices.sizes)))
    np.put_along_axis(masks, one_each, True, axis=1)
    return masks


def require_agreement(model: Model, graph: PolicyGraph, generator: np.random.Generator) -> None:
    for rows in BATCH_SIZES:
        inputs = trial_inputs(graph, rows, generator)
        try:
            outputs = model.run(inputs)
        except Exception as error:  # The runtime's errors share no narrower base.
            raise _failure(f"it cannot run a batch of {rows} ({error})") from error
        if wrong := _differing(graph.policy, inputs, outputs):
            raise _failure(f"on a batch of {rows}, its {wrong} differs from the policy's")


def _failure(problem: str) -> CoveyError:
    return CoveyError(
        f"The ONNX model failed its check, and was not written: {problem}. A network must have finite "
        "weights, take any batch size, and in eval mode depend on nothing but its input."
    )


@torch.inference_mode()
def _differing(policy: Policy, raw: Columns, outputs: Columns) -> str | None:
    """Takes the way of `policy.act`, not the graph's, so that masks and decoding are checked too."""
    spaces, rows = policy.spaces, len(next(iter(raw.values())))
    columns = {name: raw[name].astype(part.dtype) for name, part in spaces.policy_parts.items()}
    if MASK in raw:
        columns[MASK] = np.array([spaces.choices.read_mask(mask) for mask in raw[MASK].astype(np.int8)])
    if MEMORY in raw:
        player = Player(policy)
        player.memory = raw[MEMORY]
        player.reward(raw.get(PREVIOUS_REWARD, np.zeros(rows)))
        columns[MEMORY] = player.memory
    inputs, noise = to_tensors(columns), torch.zeros(rows, policy.noise_size)
    if EPSILON in raw:
        noise = policy.explore(torch.tensor(raw[EPSILON]), torch.full((1,), RANDOM_SHARE))

    values = policy.value(inputs).numpy() if VALUE in outputs else np.zeros(rows)
    slack = TOLERANCE * max(1.0, float(np.abs(values).max()))
    if VALUE in outputs and not (np.abs(outputs[VALUE] / policy.reward_scale() - values) <= slack).all():
        return VALUE
    # Rounding may break a near tie either way, so the model's choices get a small head start.
    for part in spaces.actions.parts:
        if isinstance(choices := part.actions, Choices):
            indices = (outputs[part.name] - choices.start).reshape(rows, -1).astype(np.int64)
            if not ((indices >= 0) & (indices < choices.sizes)).all():
                return part.name
            chosen = torch.tensor(part.outputs.start + choices.offsets + indices)
            noise = noise + torch.zeros_like(noise).scatter(1, chosen, max(TOLERANCE, slack / 100))
    action, memory = step_on(policy, inputs, noise)
    if MEMORY in raw and not np.allclose(outputs[NEXT_MEMORY], memory, TOLERANCE, TOLERANCE):
        return NEXT_MEMORY
    for part, own in zip(spaces.actions.parts, spaces.actions.split(action.numpy()), strict=True):
        if isinstance(part.actions, Continuous):
            agrees = _same_amounts(part.actions, own, outputs[part.name])
        else:
            agrees = np.array_equal(part.actions.decode(own), outputs[part.name])
        if not agrees:
            return part.name
    return None


def _same_amounts(box: Continuous, action: Array, given: Array) -> bool:
    slack = TOLERANCE * (1 + np.abs(action))
    least, most = (box.decode(action + sign * slack).astype(np.float64) for sign in (-1, 1))
    rounding = 2 * np.finfo(np.float16 if box.space.dtype == np.float16 else np.float32).eps * np.abs(given)
    return bool(((least - rounding <= given) & (given <= most + rounding)).all())
