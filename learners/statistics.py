"""What a policy's normalizers take from a rollout."""

import functools
from collections.abc import Iterable

from covey.actors.moments import RETURN, Moments, discounted_so_far
from covey.actors.rollout import GOALS, Rollout
from covey.common.state import Array
from covey.learners.algorithm import Algorithm


def moments_of(
    rollout: Rollout, normalizers: Iterable[str], algorithm: Algorithm, discounted: Array
) -> dict[str, Moments]:
    """It updates `discounted` [envs], each episode's discounted return so far."""
    moments, relabels = {}, bool((replay := algorithm.replay()) and replay.relabelled)
    for name in normalizers:
        if name == RETURN:
            sums = discounted_so_far(rollout, discounted, algorithm.gamma)
            if rollout.steps and (measured := algorithm.measure_returns(sums[rollout.valid])):
                moments[name] = measured
        elif rollout.steps:
            # In hindsight any achieved goal may be the desired one, so the two share their statistics.
            names = GOALS if relabels and name in GOALS else (name,)
            each = (Moments.of_observations(rollout.inputs[one][:-1][rollout.valid]) for one in names)
            moments[name] = functools.reduce(Moments.merge, each)
    return moments
