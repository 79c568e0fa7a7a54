"""Loading recorded episodes into the shards, before the first round."""

import itertools
import logging

import numpy as np

from covey.actors.moments import Moments
from covey.cluster.planning.data_setting import data_of
from covey.cluster.planning.experiment import Experiment
from covey.cluster.schedules.counters import Counters
from covey.cluster.workers.fleet import Fleet
from covey.common.errors import ConfigError
from covey.learners.adders import NStepAdder
from covey.learners.replay.spec import MAX_ENVS, shard_of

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
    size = min(rows_per_batch(experiment.spaces), max(32, min(counters.shard_capacities) // 16))
    for rollout in read_rollouts(data_of(run.prefill), experiment.spaces, size, needs_next_masks=True):
        shard = int(np.argmin(loaded / counters.shard_capacities))
        if (env := next(streams[shard])) not in adders:
            adders[env] = experiment.algorithm.adder(experiment.spaces, np.array([RECORDED * MAX_ENVS + env]))
        if not isinstance(adder := adders[env], NStepAdder):
            raise ConfigError("prefill needs an algorithm whose adder is an NStepAdder. Leave it out.")
        if run.clip_rewards:
            rollout = rollout.with_clipped_rewards()
        statistics.add(rollout)
        fleet.result(fleet.submit(fleet.shards[shard], "add", None, adder.add_whole(rollout)))
        counters.insert(shard, rollout.steps)
        loaded[shard] += rollout.steps
    counters.credit.inserted = held = sum(counters.shard_sizes)
    log.info("The replay holds %s of the %s recorded transitions.", f"{held:,}", f"{loaded.sum():,.0f}")
    return statistics.moments
