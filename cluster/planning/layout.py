"""Which process steps which envs, and how many processes help. None of it changes what a run learns."""

import itertools
import math
from typing import NamedTuple

from covey.actors.collect.timing import StepCost
from covey.cluster.planning.run_config import RunConfig
from covey.learners.replay.spec import apportion

LEAST_SLICE_SECONDS = 0.05
"""A process that steps for less than this in a round is not worth its calls."""
LEAST_SAVING_SECONDS = 30.0
"""Over the rest of the run. Starting the processes takes a good part of that."""
PROCESSES_PER_EVALUATOR = 2
EARLY_EVALUATION_ROUNDS = 200
"""For an evaluation within so many rounds, an evaluator starts beside the other workers."""


class Slice(NamedTuple):
    """Some of an actor's envs, by their index in it."""

    process: int
    envs: range


def layout(actors: int, envs: int, processes: int) -> list[list[Slice]]:
    """Each actor's slices."""
    if processes <= actors:
        return [[Slice(actor % processes, range(envs))] for actor in range(actors)]
    places, slices = iter(range(processes)), []
    for count in apportion(processes, [1] * actors):
        ends = [envs * part // count for part in range(count + 1)]
        slices.append([Slice(next(places), range(*span)) for span in itertools.pairwise(ends)])
    return slices


def evaluators_for(run: RunConfig, processes: int) -> int:
    """Envs that are worth splitting for training would otherwise keep the run waiting for evaluations."""
    if run.single_instance:
        return 0
    # Only the training envs have been checked for what splitting would change.
    if not run.eval_every or processes <= run.actors or run.eval_env_args:
        return int(bool(run.eval_every))
    envs = min(run.eval_episodes, run.eval_envs)
    return _fewest_with_like_slices(envs, math.ceil(processes / PROCESSES_PER_EVALUATOR))


def rounds_to_evaluation(run: RunConfig, steps: int) -> float:
    if not run.eval_every:
        return math.inf
    return min(run.eval_every - steps % run.eval_every, run.steps - steps) / (
        run.total_envs * run.rollout_steps
    )


def shards_join_actor(run: RunConfig, processes: int, learners: int, cores: float) -> bool:
    """Without a core of their own, shards save their calls by living where their items come from.

    Several actors would wait for each other's shards, and async replaces a lost worker alone. An env that
    exists only once has them beside it, since hindsight asks it for rewards.
    """
    is_one_actor = processes == run.actors == 1 and not run.rules.inexact_because
    return bool(run.single_instance) or (is_one_actor and cores < learners + 1 + (run.shards or 0))


def _fewest_with_like_slices(envs: int, processes: int) -> int:
    """The fewest processes whose largest slice is no larger than that of so many."""
    return math.ceil(envs / math.ceil(envs / processes))


class FreeResources(NamedTuple):
    """What all the processes that step envs could have."""

    cores: float
    free_bytes: float


def processes_for(run: RunConfig, envs: int, steps_left: int, cost: StepCost, free: FreeResources) -> int:
    """How many processes help one actor with so many envs."""
    rollout = cost.seconds * envs * run.rollout_steps
    limits = (
        envs,
        rollout / LEAST_SLICE_SECONDS,
        free.cores / run.actors / max(cost.core_share, 0.01) + 0.25,
        1 + free.free_bytes / run.actors / cost.process_bytes / (1 + 1 / PROCESSES_PER_EVALUATOR),
    )
    count = _fewest_with_like_slices(envs, max(1, int(min(limits))))
    rounds = math.ceil(steps_left / (run.total_envs * run.rollout_steps))
    return count if rounds * rollout * (1 - 1 / count) > LEAST_SAVING_SECONDS else 1
