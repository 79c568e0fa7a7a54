"""A policy from end to end as one module: raw float32 inputs to the env's own action, and the value."""

import warnings
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.opponents import EPSILON as RANDOM_SHARE
from covey.actors.policies.policy import Policy, Tensors, to_tensors
from covey.actors.policies.q_policy import QPolicy
from covey.actors.rollout import MEMORY
from covey.actors.serving.model import EPSILON, NEXT_MEMORY, PREVIOUS_REWARD, VALUE, Specs, TensorSpec
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK, Choices, Continuous
from covey.common.errors import ConfigError
from covey.common.state import Array, Columns

FLOAT = np.dtype(np.float32)
LARGEST_WHOLE = 2**24
"""Up to here, float32 holds every whole number."""


class PolicyGraph(nn.Module):
    """Export traces `forward`. As it is, this is also a `Model`."""

    def __init__(self, policy: Policy, stochastic: bool) -> None:
        super().__init__()
        spaces, actions = policy.spaces, policy.spaces.actions
        _require_exact_in_float32(spaces)
        for loss in _float32_losses(policy):
            warnings.warn(
                f"Exported and served policies take float32 inputs, and {loss}. Have the env subtract an "
                "offset, or use policy.act, which keeps the env's precision.",
                stacklevel=4,
            )
        self.policy, self.stochastic = policy, stochastic
        self._parts = actions.parts
        self.decoders = nn.ModuleList(
            _Offset(part.actions) if isinstance(part.actions, Choices) else _Rescale(part.actions)
            for part in actions.parts
        )
        self._reward_scale = policy.reward_scale()
        self._explores_below = NormalDist().inv_cdf(RANDOM_SHARE ** (1 / policy.noise_size))

        shapes = {name: part.shape for name, part in spaces.policy_parts.items()}
        if spaces.masked:
            shapes[MASK] = (spaces.choices.mask_entries,)
        if stochastic:
            shapes[EPSILON] = (policy.noise_size,)
        if memory_size := policy.initial_memory(1).shape[1]:
            shapes[MEMORY] = (memory_size,)
        if policy.remembers_reward():
            shapes[PREVIOUS_REWARD] = ()
        self.inputs: Specs = {name: TensorSpec(shape, FLOAT) for name, shape in shapes.items()}
        has_value = policy.value_parts.keys() <= shapes.keys()
        self.outputs: Specs = {
            **{part.name: TensorSpec(part.shape, FLOAT) for part in actions.parts},
            **({VALUE: TensorSpec((), FLOAT)} if has_value else {}),
            **({NEXT_MEMORY: self.inputs[MEMORY]} if memory_size else {}),
        }
        self.rows: int | None = None
        self.spaces: Spaces | None = spaces

    def forward(self, *columns: Tensor) -> tuple[Tensor, ...]:
        """From `inputs` to `outputs`, each in its order."""
        inputs = dict(zip(self.inputs, columns, strict=True))
        if MASK in inputs:
            inputs[MASK] = self._legal(inputs[MASK])
        noise = torch.zeros(1, self.policy.noise_size)
        if self.stochastic:
            noise = self._explore(inputs.pop(EPSILON))
        if PREVIOUS_REWARD in inputs:
            inputs[MEMORY] = torch.cat([inputs[MEMORY][:, :-1], inputs.pop(PREVIOUS_REWARD).unsqueeze(1)], 1)
        action, memory = step_on(self.policy, inputs, noise)
        rows = columns[0].shape[0]
        flat = action.float().reshape(rows, self.policy.spaces.actions.width)
        decoded = [
            decoder(flat[:, part.columns].reshape(rows, *part.shape))
            for part, decoder in zip(self._parts, self.decoders, strict=True)
        ]
        remembered = [memory] if MEMORY in inputs else []
        value = [self.policy.value(inputs) * self._reward_scale] if VALUE in self.outputs else []
        return *decoded, *value, *remembered

    def _explore(self, normal: Tensor) -> Tensor:
        if not isinstance(self.policy, QPolicy):
            return self.policy.explore(normal, torch.full((1,), RANDOM_SHARE))
        # As `QPolicy.explore`, whose log_ndtr ONNX lacks.
        return normal * (normal.amax(1, keepdim=True) <= self._explores_below).float() * 1e30

    def _legal(self, mask: Tensor) -> Tensor:
        flags = []
        for part in self._parts:
            if isinstance(part.actions, Choices):
                own = mask[:, part.entries]
                if part.actions.has_bits:  # Gymnasium's form: 0 for off, 1 for on, 2 for free.
                    own = torch.stack([(own - 1).abs(), own], 2).flatten(1)
                flags.append(own)
        return torch.cat(flags, 1) > 0.5

    @torch.inference_mode()
    def run(self, inputs: Columns) -> Columns:
        tensors = to_tensors(inputs)
        results = self.forward(*(tensors[name] for name in self.inputs))
        return {name: result.numpy() for name, result in zip(self.outputs, results, strict=True)}


def step_on(policy: Policy, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The actions and the next memory, for inputs among which the memory is, unless it is empty."""
    seen = {name: column for name, column in inputs.items() if name != MEMORY}
    action, _, memory = policy.step(seen, noise, inputs.get(MEMORY, torch.zeros(1, 0)))
    return action, memory


class _Offset(nn.Module):
    """`Choices.decode` in float32."""

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.start = _constant(choices.start)

    def forward(self, action: Tensor) -> Tensor:
        return action + self.start


class _Rescale(nn.Module):
    """`Continuous.decode` in float32."""

    def __init__(self, box: Continuous) -> None:
        super().__init__()
        self.middle, self.reach = _constant(box.middle), _constant(box.reach)
        self.low, self.high = _constant(-_at_most(-box.low)), _constant(_at_most(box.high))
        self._is_whole = box.space.low.dtype.kind != "f"

    def forward(self, action: Tensor) -> Tensor:
        scaled = self.middle + self.reach * action
        return (scaled.round() if self._is_whole else scaled).maximum(self.low).minimum(self.high)


def _constant(values: Array) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=torch.float32))


def _at_most(bound: Array) -> Array:
    """The nearest finite float32 that is not above it: rounding must not widen a float64 Box."""
    largest = float(np.finfo(FLOAT).max)
    rounded = np.clip(bound, -largest, largest).astype(FLOAT)
    return np.where(rounded > bound, np.nextafter(rounded, FLOAT.type(-largest)), rounded)


def _float32_losses(policy: Policy) -> Iterator[str]:
    """In words, each part that the policy tells apart more finely than float32 can."""
    normalizers = policy.normalizers() if policy.spaces.encoding.any_scale else {}
    for name, part in policy.spaces.policy_parts.items():
        if np.can_cast(part.dtype, FLOAT):
            continue
        if name in normalizers:
            mean, spread = (
                normalizers[name].mean.numpy().ravel(),
                normalizers[name].variance.sqrt().numpy().ravel(),
            )
            with np.errstate(over="ignore", invalid="ignore"):
                step = np.nan_to_num(np.spacing((np.abs(mean) + spread).astype(FLOAT)), nan=np.inf)
            # Whole numbers lose nothing to steps of 1.
            is_lossy = (spread > 0) & (step > spread / 100) & ((step > 1) | (part.dtype.kind == "f"))
            if is_lossy.any():
                at = np.argmax(is_lossy)
                yield (
                    f"'{name}' varies by {spread[at]:.3g} around {mean[at]:.10g}, where float32 has steps of "
                    f"{step[at]:.3g}"
                )
        elif part.raw_bounds and np.abs(np.array(part.raw_bounds, np.float64)).max() > LARGEST_WHOLE:
            yield f"'{name}' can exceed {LARGEST_WHOLE:,}, beyond which float32 skips whole numbers"


def _require_exact_in_float32(spaces: Spaces) -> None:
    ranges = {name: (part.start, part.sizes) for name, part in spaces.policy_parts.items()}
    for part in spaces.actions.parts:
        if isinstance(part.actions, Choices):
            ranges[part.name] = (part.actions.start, part.actions.sizes)
    for name, (start, sizes) in ranges.items():
        if start is None or sizes is None:
            continue
        if start.min() < -LARGEST_WHOLE or (start.ravel() + sizes.ravel() - 1).max() > LARGEST_WHOLE:
            raise ConfigError(
                f"'{name}' has discrete values beyond {LARGEST_WHOLE:,}, which float32 cannot tell apart. "
                "Give its space a start nearer to 0, or use policy.act."
            )
