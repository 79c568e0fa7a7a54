"""Which process steps which envs, and how many processes help. None of it changes what a run learns."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from covey.cluster.planning.run_config import RunConfig
from covey.learners.replay.spec import apportion

LEAST_SHARE_SECONDS = 0.05
"""A process that steps for less than this in a round is not worth its calls."""
LEAST_SAVING_SECONDS = 30.0
"""Over the rest of the run. Starting the processes takes a good part of that."""
PROCESSES_PER_EVALUATOR = 2


class Share(NamedTuple):
    """Some of an actor's envs, by their index in it."""

    process: int
    slot: int
    """Which of its process's workers steps them."""
    envs: range


def layout(actors: int, envs: int, processes: int) -> list[list[Share]]:
    """Each actor's shares. Slot 0 of a split actor's first process joins their rollouts."""
    if processes <= actors:
        return [[Share(actor % processes, actor // processes, range(envs))] for actor in range(actors)]
    places, shares = iter(range(processes)), []
    for count in apportion(processes, [1] * actors):
        ends = [envs * part // count for part in range(count + 1)]
        shares.append([Share(next(places), int(count > 1), range(*ends[part:][:2])) for part in range(count)])
    return shares


def evaluators_for(run: RunConfig, processes: int) -> int:
    """Envs that are worth splitting for training would otherwise keep the run waiting for evaluations."""
    # Only the training envs have been checked for what splitting would change.
    if not run.eval_every or processes <= run.actors or run.eval_env_args:
        return int(bool(run.eval_every))
    envs = min(run.eval_episodes, run.eval_envs)
    return fewest_with_like_shares(envs, math.ceil(processes / PROCESSES_PER_EVALUATOR))


def fewest_with_like_shares(envs: int, processes: int) -> int:
    """The fewest processes whose largest share is no larger than that of so many."""
    return math.ceil(envs / math.ceil(envs / processes))


@dataclass(frozen=True)
class StepCost:
    """Of one step of all of an actor's envs."""

    seconds: float
    core_share: float
    """Of that time, how much a processor was busy."""
    process_bytes: int


@dataclass(frozen=True)
class Room:
    """What one actor's envs could have, and what is left for them to do."""

    cores: float
    free_bytes: float
    envs: int
    rollout_steps: int
    rounds: int

    def processes_for(self, cost: StepCost) -> int:
        rollout = cost.seconds * self.rollout_steps
        limits = (
            self.envs,
            rollout / LEAST_SHARE_SECONDS,
            self.cores / max(cost.core_share, 0.01) + 0.25,
            1 + self.free_bytes / cost.process_bytes / (1 + 1 / PROCESSES_PER_EVALUATOR),
        )
        count = fewest_with_like_shares(self.envs, max(1, int(min(limits))))
        return count if self.rounds * rollout * (1 - 1 / count) > LEAST_SAVING_SECONDS else 1
