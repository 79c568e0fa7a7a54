"""The tasks that build a worker of each role in an empty process."""

import time
from collections.abc import Sequence

from covey.actors.envs.calls import EnvCall
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.sizes import transition_bytes
from covey.cluster.workers.fleet import Fleet, Member, Task
from covey.cluster.workers.relabelling import Relabelling
from covey.cluster.workers.runtime import WorkerLost
from covey.common.seeding import derive_seed
from covey.learners.replay.shard import ShardSpec
from covey.learners.replay.spec import envs_by_shard

_WORKERS = __name__.rpartition(".")[0]
"""Workers are named, not imported, so that the driver does without torch."""
ACTOR, LEARNER = f"{_WORKERS}.actor:ActorWorker", f"{_WORKERS}.learner:LearnerWorker"
EVALUATOR = f"{_WORKERS}.evaluator:EvaluatorWorker"


def build_learners(experiment: Experiment, fleet: Fleet) -> list[Task]:
    learners = fleet.having("learner")
    return [fleet.submit(one, "build", LEARNER, experiment, one.index, len(learners)) for one in learners]


def link_learners(fleet: Fleet) -> None:
    """Carry their addresses to and fro until they are connected."""
    entries, learners = dict[str, bytes](), fleet.having("learner")
    deadline, is_linked = time.monotonic() + fleet.start_timeout, len(learners) == 1
    while not is_linked:
        if time.monotonic() > deadline:
            raise WorkerLost(f"the learners did not reach each other within {fleet.start_timeout:g} s")
        answers = fleet.results(fleet.submit(one, "meet", entries) for one in learners)
        entries = {key: value for known, _ in answers for key, value in known.items()}
        is_linked = all(is_up for _, is_up in answers)


def build_evaluator(experiment: Experiment, fleet: Fleet, evaluator: Member) -> Task:
    return fleet.submit(evaluator, "build", EVALUATOR, experiment)


def build_shard(
    experiment: Experiment,
    fleet: Fleet,
    shard: Member,
    capacity: int,
    start_round: int,
    calls: Sequence[EnvCall] = (),
) -> Task:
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
    relabelling = Relabelling(experiment, shard.index, calls) if experiment.relabelled else None
    arguments = (spec, shard.index, transition_bytes(experiment), relabelling)
    return fleet.submit(shard, "build", f"{_WORKERS}.shard:ShardWorker", *arguments)
