"""Loading recorded episodes into the shards, before the first round."""

import itertools
import logging

import numpy as np

from covey.actors.moments import Moments
from covey.cluster.planning.data_setting import data_of
from covey.cluster.planning.experiment import Experiment
from covey.cluster.schedules.counters import Counters
from covey.cluster.workers.fleet import Fleet
from covey.learners.replay.spec import MAX_ENVS, shard_of
from covey.learners.sequence_adder import require_whole_adder, with_previous

log = logging.getLogger("covey")

RECORDED = 2**40
"""In place of the round in which a stream began: one that no run reaches."""


def prefill(experiment: Experiment, fleet: Fleet, counters: Counters) -> dict[str, Moments]:
    """The transitions count towards the warm-up, but are no steps of the run and pay for no updates.

    Returns their statistics, for the normalizers.
    """
    from covey.learners.data.dataset import Statistics
    from covey.learners.data.reading import read_rollouts
    from covey.learners.data.schema import rows_per_batch

    run, envs = experiment.run, np.arange(experiment.run.total_envs)
    homes = shard_of(envs, run.total_envs, len(fleet.shards))
    streams = [itertools.cycle(envs[homes == shard.index].tolist()) for shard in fleet.shards]
    adders: dict[int, object] = {}
    loaded = np.zeros(len(fleet.shards))
    statistics = Statistics(experiment.spaces, experiment.algorithm)
    # Pieces that are small beside a shard fill the shards evenly.
    replay = experiment.algorithm.replay()
    assert replay is not None
    smallest = min(counters.shard_capacities) * replay.steps_per_insert
    size, steps = min(rows_per_batch(experiment.spaces), max(32, smallest // 16)), 0
    for rollout in read_rollouts(
        data_of(run.prefill), experiment.spaces, size, needs_next_masks=True, clip_actions=run.clip_actions
    ):
        shard = int(np.argmin(loaded / counters.shard_capacities))
        if (env := next(streams[shard])) not in adders:
            adders[env] = experiment.algorithm.adder(experiment.spaces, np.array([RECORDED * MAX_ENVS + env]))
        rollout = with_previous(rollout, experiment.spaces, experiment.algorithm)
        if run.clip_rewards:
            rollout = rollout.with_clipped_rewards()
        statistics.add(rollout)
        push = require_whole_adder(adders[env], "prefill").add_whole(rollout)
        fleet.result(fleet.submit(fleet.shards[shard], "add", None, push))
        counters.insert(shard, items := len(push.items["stream"]))
        loaded[shard] += items
        steps += rollout.steps
    counters.limiter.inserted = held = sum(counters.shard_sizes)
    held = round(steps * held / loaded.sum())
    log.info("The replay holds %s of the %s recorded transitions.", f"{held:,}", f"{steps:,}")
    return statistics.moments
