"""Refusing runs that cannot fit in memory: before they start, wherever that can be foreseen."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from covey.actors.spaces.actions import MASK
from covey.cluster.planning.experiment import Experiment
from covey.common.errors import ConfigError, TrainingError
from covey.learners.adders import item_bytes
from covey.learners.replay.images import Layout
from covey.learners.replay.spec import MAX_ENVS

MAX_ROUND_BYTES = 4 * 2**30
MAX_ROUND_STEPS = 10_000_000
WORKER_BYTES = 200 * 2**20
_TREE_BYTES = 10


def machine_memory() -> int:
    """Physical memory, or the container's or the process's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    if hasattr(psutil, "RLIMIT_AS"):
        limits += [psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


def require_replay_fits(transitions: int, each: int, what: str) -> None:
    if transitions * each > (memory := machine_memory()) * 0.9:
        raise ConfigError(
            f"{what} needs up to {gibibytes(transitions * each)} ({transitions:,} transitions of "
            f"{each:,} bytes), and this machine has {gibibytes(memory)}. "
            "Lower replay_capacity, or spread shards over a cluster."
        )


@contextmanager
def explaining_memory() -> Iterator[None]:
    """For what planning cannot foresee, as the size of a user's network."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        said = re.search(r"(?i)(?:tried|unable) to allocate [\d.]+ \w+", str(error))
        if not (said or isinstance(error, MemoryError)):
            raise
        raise TrainingError(
            f"Out of memory ({said[0].lower() if said else 'in Python'}). This machine has "
            f"{gibibytes(machine_memory())}. Use a smaller network, or smaller batches and rollouts."
        ) from error


def transition_bytes(experiment: Experiment) -> int:
    """The most that one item takes in replay. How well an env's images will compress cannot be foreseen."""
    spaces, replay = experiment.spaces, experiment.algorithm.replay()
    assert replay is not None
    frame = 0
    for name, row in spaces.empty(1).items():
        newest = row if name == MASK or spaces.frame_stack == 1 else row[:, -1]
        frame += image.most_bytes if (image := Layout.of(newest)) else newest.nbytes
    if replay.sequences:  # Each frame has its step beside it.
        frame = (frame + spaces.actions.nbytes + 6) * replay.steps_per_insert
    return frame + item_bytes(spaces, replay) + (_TREE_BYTES if replay.priority_exponent is not None else 0)


def require_fits(experiment: Experiment, on_this_machine: bool) -> None:
    run, replay = experiment.run, experiment.algorithm.replay()
    steps = run.total_envs * run.rollout_steps
    if run.total_envs > MAX_ENVS or steps > MAX_ROUND_STEPS:
        raise ConfigError(
            f"A round would have {run.total_envs:,} envs and {steps:,} steps; the limits are "
            f"{MAX_ENVS:,} and {MAX_ROUND_STEPS:,}. Lower actors, envs_per_actor or rollout_steps."
        )
    observation = sum(row.nbytes for row in experiment.spaces.empty(1).values())
    moved: float = steps * observation
    if replay:
        frames = replay.sequences.length + 1 if replay.sequences else 2 + replay.between
        moved = max(
            moved, replay.samples_for(steps) * (frames * observation + item_bytes(experiment.spaces, replay))
        )
    if moved > MAX_ROUND_BYTES:
        raise ConfigError(
            f"A round would hand the learner {gibibytes(moved)}; the limit is {gibibytes(MAX_ROUND_BYTES)}. "
            f"Lower rollout_steps or envs_per_actor{', or samples_per_insert' if replay else ''}."
        )
    if not on_this_machine:
        return
    if replay:
        require_replay_fits(replay.capacity, transition_bytes(experiment), "The replay")
    _require_learner_fits(experiment)
    if not run.inline and run.first_processes * WORKER_BYTES > machine_memory():
        raise ConfigError(
            f"{run.first_processes} actors need at least {gibibytes(run.first_processes * WORKER_BYTES)}, "
            f"and this machine has {gibibytes(machine_memory())}. Lower processes, or use a cluster."
        )


def _require_learner_fits(experiment: Experiment) -> None:
    """By the least that the hidden layers of the default network take."""
    algorithm, replay = experiment.algorithm, experiment.algorithm.replay()
    if algorithm.network is not None:
        return
    parts = experiment.spaces.policy_parts.values()
    widths = [
        sum(math.prod(part.encoded_shape) for part in parts if part.channel_axes is None),
        *algorithm.hidden,
    ]
    weights = sum(before * after for before, after in itertools.pairwise(widths))
    rows = replay.in_steps(replay.batch_size, 0)[0] if replay else 0
    # Float32: a weight has a gradient and Adam's two moments, and an activation has a gradient.
    for_weights, for_batch = 4 * 4 * weights, 4 * 2 * rows * sum(algorithm.hidden)
    if for_weights + for_batch > machine_memory() and not _has_gpu(experiment):
        batch = f", and {gibibytes(for_batch)} for a batch of {rows:,}" if rows else ""
        raise ConfigError(
            f"The learner needs at least {gibibytes(for_weights)} for {weights:,} weights "
            f"({widths[0]:,} inputs, hidden = {list(algorithm.hidden)}){batch}. This machine has "
            f"{gibibytes(machine_memory())}. "
            f"Lower hidden{' or the batch size' if rows else ''}, or make the observation smaller."
        )


def _has_gpu(experiment: Experiment) -> bool:
    import torch

    return experiment.run.device != "cpu" and torch.cuda.is_available()
