"""The tasks that build a worker of each role in an empty process."""

from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.sizes import transition_bytes
from covey.cluster.workers.fleet import Fleet, Member, Task
from covey.common.seeding import derive_seed
from covey.learners.replay.shard import ShardSpec
from covey.learners.replay.spec import envs_by_shard

_WORKERS = __name__.rpartition(".")[0]
"""Workers are named, not imported, so that the driver does without torch."""
ACTOR, LEARNER = f"{_WORKERS}.actor:ActorWorker", f"{_WORKERS}.learner:LearnerWorker"


def build_learner(experiment: Experiment, fleet: Fleet) -> Task:
    return fleet.submit(fleet.learner, "build", LEARNER, experiment)


def build_evaluator(experiment: Experiment, fleet: Fleet, evaluator: Member) -> Task:
    return fleet.submit(evaluator, "build", f"{_WORKERS}.evaluator:EvaluatorWorker", experiment)


def build_shard(experiment: Experiment, fleet: Fleet, shard: Member, capacity: int, start_round: int) -> Task:
    run, spaces, replay = experiment.run, experiment.spaces, experiment.algorithm.replay()
    assert replay is not None
    spec = ShardSpec(
        capacity,
        int(envs_by_shard(run.total_envs, len(fleet.shards))[shard.index]),
        derive_seed(run.seed, "shard", shard.index, start_round),
        replay.priority_exponent,
        spaces.frame_stack,
        tuple(spaces.parts),
        replay.sequences,
    )
    arguments = (spec, shard.index, transition_bytes(experiment))
    return fleet.submit(shard, "build", f"{_WORKERS}.shard:ShardWorker", *arguments)
