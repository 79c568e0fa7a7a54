"""Memory with SAC, with quantiles and Munchausen, and with recorded episodes."""

import numpy as np
import pytest

import covey
from covey.actors.collect.envs import collect
from covey.actors.envs.batch import EnvBatch
from covey.actors.noise import NormalNoise
from covey.actors.player import Player
from covey.common.seeding import Globals
from covey.extend import SequenceAdder
from covey.learners.replay.shard import Shard, ShardSpec
from covey.learners.sequence_adder import with_previous
from covey.learners.sources.dataset import _with_memory
from tests.helpers import FULL_DQN, ROOT, log_of, recipe_of, rollouts, stopped_at
from tests.memory.memory_envs import Aim, Noisy, stacked

SLOW = pytest.mark.slow
CUE = f"{ROOT}/examples/memory.py:Cue"
BOTH = {"quantiles": 4, "munchausen": True}
SHORT = {"memory": "gru", "memory_size": 16, "hidden": [32], "sequence_length": 8}
REPLAYED = SHORT | {"burn_in": 2, "batch_size": 96}
SAC = REPLAYED | {"samples_per_insert": 24, "warmup_steps": 200, "learning_rate": 0.01, "polyak_rate": 0.05}


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 3_000, "env_args": {"delay": 2}, **REPLAYED},
        pytest.param({"steps": 50_000, "memory": "gru", "quantiles": 32}, marks=SLOW),
    ],
)
def test_dqn_with_quantiles_and_munchausen_recalls_the_cue(train, settings):
    result = train("dqn", CUE, **BOTH | settings)
    assert covey.evaluate(result.policy, episodes=40).mean_return == 1


def test_sac_recalls_the_cue_and_knows_what_that_is_worth(train):
    # The value includes the entropy bonus, and the temperature has no time to fall.
    policy = train("sac", Aim, steps=1_200, initial_temperature=0.02, **SAC).policy
    assert covey.evaluate(policy, episodes=20).mean_return > 0.9
    assert policy.player().value([1, 0]) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    "settings",
    [
        FULL_DQN | REPLAYED | BOTH | {"env": stacked, "value_rescaling": True, "samples_per_insert": 4},
        SAC | {"algorithm": "sac", "env": Aim, "prioritized": True, "quantiles": 4, "samples_per_insert": 4},
    ],
    ids=["dqn", "sac"],
)
def test_they_resume_exactly_after_a_prefill(train, fresh, tmp_path, settings):
    settings = settings | {"feed_previous": True, "actors": 2, "shards": 2}
    covey.record(train(**settings, steps=50).policy, data := tmp_path / "data.parquet", episodes=70)
    settings |= {"steps": 500, "prefill": data}
    whole, stopped = train(**settings), stopped_at(150, **fresh(**settings))
    assert stopped.updates and "The replay holds" in log_of(stopped)  # The data was the warm-up.
    resumed = covey.resume(stopped.dir)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)


def cues(answer):
    """Episodes of `Cue(delay=2)`, whose last action is `answer(side, a random action)`."""
    generator = np.random.default_rng(0)
    for side, *actions in generator.integers(2, size=(200, 4)):
        actions[-1] = answer(side, actions[-1])
        yield {
            "obs": np.float32([np.eye(3)[side], [0, 0, 0], [0, 0, 1], [0, 0, 0]]),
            "actions": actions,
            "rewards": [0, 0, float(actions[-1] == side)],
            "terminateds": [False, False, True],
        }


@pytest.mark.parametrize(
    ("algorithm", "answer", "settings"),
    [
        ("ppo", lambda side, _: side, SHORT | {"clone_epochs": 30, "epochs": 1, "learning_rate": 0.01}),
        ("dqn", lambda _, random: random, REPLAYED | {"epochs": 30, "learning_rate": 0.01}),
    ],
)
def test_a_fit_recalls_the_cue(tmp_path, algorithm, answer, settings):
    task = {"env": CUE, "env_args": {"delay": 2}, "dir": tmp_path / "fit", "progress": False}
    fitted = covey.fit(algorithm, list(cues(answer)), **task, **settings)
    assert covey.evaluate(fitted.policy, episodes=40).mean_return == 1


def test_a_fit_of_sac_recalls_the_cue(train, tmp_path):
    covey.record(train("sac", Aim, steps=50, **SAC).policy, data := tmp_path / "data.parquet", episodes=200)
    own = REPLAYED | {
        "epochs": 20,
        "learning_rate": 0.01,
        "polyak_rate": 0.05,
        "dir": tmp_path / "fit",
        "progress": False,
    }
    assert covey.evaluate(covey.fit("sac", data, env=Aim, **own).policy, episodes=20).mean_return > 0.6


@pytest.mark.parametrize("feed_previous", [False, True])
@pytest.mark.parametrize(("kind", "env"), [(covey.PPO, Noisy), (covey.SAC, Aim)])
def test_a_fit_finds_the_memories_that_the_actor_had(kind, env, feed_previous):
    recipe, algorithm = recipe_of(env), kind(memory="lstm", hidden=[5], feed_previous=feed_previous)
    with Globals(0).active():
        policy, envs = algorithm.policy(recipe.spaces), EnvBatch(recipe, 1, 0, "actor 0")
        envs.reset()
        played = collect(envs, Player(policy, NormalNoise(0)), np.zeros((40, 1)))
    recorded = with_previous(type(played)(**vars(played) | {"memory": None}), recipe.spaces, algorithm)
    assert played.ended.sum() > 2
    np.testing.assert_allclose(_with_memory(policy, recorded).memory, played.memory, atol=1e-5)


@pytest.mark.parametrize("steps", [1, 7, 23])
def test_each_recorded_step_comes_after_some_burn_in(steps):
    algorithm = covey.DQN(memory="gru", sequence_length=9, burn_in=6)
    recorded, spaces = rollouts(stacked, [steps, steps], count=1)
    shard = Shard(ShardSpec(99, 1, 0, None, 3, tuple(spaces.parts), algorithm.replay().sequences))
    adder = algorithm.adder(spaces, np.arange(1))
    for rollout in recorded:
        shard.add(None, adder.add_whole(rollout))
    frames = shard.sample(1, 2_000).inputs
    learned = frames[SequenceAdder.REWARD][0, :, 7:][~frames[SequenceAdder.STARTS][0, :, 7:]]
    assert set(learned) == {reward for rollout in recorded for reward in rollout.reward.ravel()}
