"""Returns and advantages as pure functions. Time is the first axis; any further axes are envs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from covey.common.state import Array


def _arrays(**named: ArrayLike) -> list[Array]:
    arrays = {name: np.asarray(values) for name, values in named.items()}
    shapes = {name: array.shape for name, array in arrays.items()}
    if len(set(shapes.values())) > 1 or () in shapes.values():
        raise ValueError(f"These must all have one shape, [steps, ...], but have {shapes}.")
    return list(arrays.values())


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """Generalized advantage estimates (Schulman et al., 2016), all arrays [steps, ...].

    `next_values` are of the observation that each step truly led to, so a truncated step bootstraps
    from its episode's last one. They are ignored where a step terminated.
    """
    steps = _arrays(
        rewards=rewards, values=values, next_values=next_values, terminated=terminated, truncated=truncated
    )
    advantages: Array = discounted_sums(*td_errors(np, steps, gamma, gae_lambda))
    return advantages


def td_errors(library: Any, steps: Sequence[Any], gamma: float, gae_lambda: float) -> tuple[Any, Any]:
    """The TD errors, and the decays under which their `discounted_sums` are GAE's advantages.

    `steps` are the five arrays of `gae`, or tensors, and `library` is NumPy or torch.
    """
    reward, value, next_value, terminated, truncated = steps
    errors = reward + float(gamma) * library.where(terminated, 0, next_value) - value
    goes_on = ~library.logical_or(terminated, truncated)
    return errors, library.full_like(errors, gamma * gae_lambda) * goes_on


class VTrace(NamedTuple):
    targets: Array
    """For the values."""
    advantages: Array
    """Not yet weighted by their own step's ratio, which a surrogate loss does."""


def vtrace(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_ratios: ArrayLike,
    gamma: float,
    gae_lambda: float = 1.0,
) -> VTrace:
    """V-trace (Espeholt et al., 2018), with both ratios clipped at 1. The arrays are as for `gae`.

    `log_ratios` are the actions' log-probabilities now, less those when they were taken. Where all are 0, the
    advantages are GAE's.
    """
    if not (0 <= gamma <= 1 and 0 <= gae_lambda <= 1):
        raise ValueError(f"gamma and gae_lambda must be from 0 to 1, not {gamma} and {gae_lambda}.")
    *steps, log_ratio = _arrays(
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        log_ratios=log_ratios,
    )
    errors, decay = td_errors(np, steps, gamma, gae_lambda)
    ratios = np.exp(np.minimum(log_ratio, 0)).astype(errors.dtype)
    return VTrace(*corrected(np, steps[1], errors, decay, ratios))


def corrected(library: Any, values: Any, errors: Any, decay: Any, ratios: Any) -> tuple[Any, Any]:
    """V-trace's targets and advantages, from what `td_errors` gives and the clipped ratios."""
    corrections = discounted_sums(ratios * errors, ratios * decay)
    later = library.concatenate([corrections[1:], library.zeros_like(corrections[:1])])
    return values + corrections, errors + decay * later


def discounted_sums(values: Any, discounts: Any) -> Any:
    """`sums[t] = values[t] + discounts[t] * sums[t + 1]`, for float arrays or tensors [steps, ...].

    A discount of 0 ends a sum. Each pass doubles how far the sums reach, so it takes log(steps) passes.
    """
    sums, discounts, reach = values * 1, discounts * 1, 1  # Copies, of an array or a tensor alike.
    while reach < len(sums):
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums


class NStepReturns(NamedTuple):
    returns: Array
    discounts: Array
    """What the value of the observation after the last summed step is multiplied by."""
    lengths: Array
    """How many steps were summed."""


def n_step_returns(
    rewards: ArrayLike, terminated: ArrayLike, truncated: ArrayLike, gamma: float, n: int
) -> NStepReturns:
    """Discounted sums of up to `n` rewards (Sutton and Barto, chapter 7), all arrays [steps, ...].

    A sum stops at its episode's end, and at the end of the arrays.
    """
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}.")
    reward, is_last, is_cut = _arrays(rewards=rewards, terminated=terminated, truncated=truncated)
    goes_on = ~np.logical_or(is_last, is_cut)
    returns = reward.astype(np.float64)
    discounts = np.where(is_last, 0.0, gamma)
    lengths = np.ones(reward.shape, np.int64)
    is_open = goes_on
    for ahead in range(1, min(n, len(reward))):
        is_open = is_open[:-1]
        returns[:-ahead] += np.where(is_open, gamma**ahead * reward[ahead:].astype(np.float64), 0)
        discounts[:-ahead] *= np.where(is_open, np.where(is_last[ahead:], 0.0, gamma), 1)
        lengths[:-ahead] += is_open
        is_open = is_open & goes_on[ahead:]
    return NStepReturns(returns, discounts, lengths)
