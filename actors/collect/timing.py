"""Timing one env with random actions, to learn how many processes would help."""

import logging
import statistics
import time
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import psutil

from covey.actors.collect.traces import tracing_files
from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.common.cores import queued_seconds
from covey.common.seeding import Globals

log = logging.getLogger("covey")

STEPS = 9
ENOUGH_SECONDS = 2.0
"""After this long, three steps do. The median leaves out a first one that warms something up."""


class StepCost(NamedTuple):
    """Of one step of one env."""

    seconds: float
    core_share: float
    """Of that time, how much a processor was busy."""
    process_bytes: int


def time_env(recipe: EnvRecipe, threads: int) -> tuple[StepCost | None, list[str]]:
    """Returns the cost, and the traces of those files that the env has left changed."""
    with Globals(0, threads).active(), tracing_files() as changed:
        try:
            with closing(EnvBatch(recipe, recipe.team_size, 0, "the probe", tolerant=False)) as envs:
                cost: StepCost | None = _time_steps(envs)
        except Exception as error:  # Training has its own rules for errors, and meets any that matter.
            log.warning("%s could not be timed, since it raised %r.", recipe.source.name, error)
            cost = None
    return cost, list(changed)


def _time_steps(envs: EnvBatch) -> StepCost:
    envs.reset()
    children = psutil.Process().children(recursive=True)  # A simulator may be a process of its own.
    generator, seconds, busy = np.random.default_rng(0), list[float](), list[float]()
    while len(seconds) < (3 if sum(seconds) > ENOUGH_SECONDS else STEPS):
        actions = envs.random_actions(generator)
        queued, before, started = queued_seconds(), _processor_time(children), time.perf_counter()
        envs.step(actions)
        elapsed = time.perf_counter() - started
        busy.append(_processor_time(children) - before)
        # On a crowded machine, an env that computes would look like one that waits, and get more processes.
        seconds.append(max(elapsed - (queued_seconds() - queued), min(elapsed, busy[-1])))
    step = statistics.median(seconds)
    return StepCost(step, min(1.0, statistics.median(busy) / step), psutil.Process().memory_info().rss)


def _processor_time(children: list[psutil.Process]) -> float:
    total = time.process_time()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total
