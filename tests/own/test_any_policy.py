"""Functions and objects as policies, leagues of opponents, and tournaments."""

import collections
import json
import shutil

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest

import covey
from covey.actors.evaluation import Outcomes
from covey.common.errors import ConfigError
from covey.tournaments import ratings_of
from tests.agents.games import SPREAD, TICTACTOE
from tests.helpers import stopped_at
from tests.own import bots

BOTS = bots.__file__
SMALL = {
    "algorithm": "ppo",
    "env": TICTACTOE,
    "steps": 768,
    "envs_per_actor": 4,
    "epochs": 1,
    "preset": "off",
}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Taxi-v3", SPREAD])
def test_a_function_gets_the_seeds_of_a_trained_policy(env, fresh):
    policy = covey.train("ppo", env, **fresh(steps=1_024, epochs=1, preset="off")).policy
    own = covey.evaluate(lambda observation, mask: policy.act(observation, mask), env, episodes=4, seed=3)
    assert own.returns == pytest.approx(covey.evaluate(policy, episodes=4, seed=3).returns, rel=1e-4)


def test_an_object_with_reset_has_each_episode_to_itself():
    class Counting:
        def reset(self):
            self.steps = 0

        def act(self, observation):
            self.steps += 1
            return bots.balance(observation) if self.steps < 50 else 0

    lengths = covey.evaluate(Counting(), "CartPole-v1", episodes=5).lengths
    assert min(lengths) > 50 and max(lengths) < 70


def test_a_recording_holds_its_very_actions_and_can_be_fitted(tmp_path, fresh):
    def swing(observation):
        return [0.3 * observation[2]]

    played = covey.record(swing, tmp_path / "own.parquet", "Pendulum-v1", episodes=2)
    rows = pq.read_table(tmp_path / "own.parquet").to_pylist()
    assert len(rows) == sum(played.lengths) == 400
    for row in rows:
        assert row["actions"] == np.float32(np.clip(swing(np.float32(row["obs"])), -2, 2)).tolist()
    fitted = covey.fit("ppo", tmp_path / "own.parquet", dir=tmp_path / "fit", epochs=1, clone_epochs=1)
    assert covey.evaluate(fitted.dir, episodes=1).episodes == 1


def test_nested_observations_and_actions_are_the_envs_own():
    class Echo(gym.Env):
        observation_space = gym.spaces.Dict(
            n=gym.spaces.Discrete(3, start=5), x=gym.spaces.Box(0, 1, (2,), float)
        )
        action_space = gym.spaces.Tuple([gym.spaces.Discrete(3, start=5), gym.spaces.Box(0, 8, (1,))])

        def reset(self, *, seed=None, options=None):
            self.observation_space.seed(seed)
            self.shown = self.observation_space.sample()
            return self.shown, {}

        def step(self, action):
            is_right = action[0] == self.shown["n"] and action[1][0] == pytest.approx(
                self.shown["x"][0], abs=1e-6
            )
            return self.shown, float(is_right), True, False, {}

    assert covey.evaluate(lambda seen: (seen["n"], seen["x"][:1]), Echo).mean_return == 1


@pytest.mark.parametrize(
    ("policy", "env", "complaint"),
    [
        (lambda seen: 7, "CartPole-v1", "returned 7, and the action is outside"),
        (lambda seen: None, "Pendulum-v1", "returned None"),
        (lambda seen: 0, TICTACTOE, "illegal.*parameter named mask"),
        (lambda seen, info: 0, "CartPole-v1", "is no policy"),
        (bots.balance, None, "Name the env"),
    ],
)
def test_a_mistake_is_named(policy, env, complaint):
    with pytest.raises(ConfigError, match=complaint):
        covey.evaluate(policy, env)


def test_the_command_line_takes_a_reference(command):
    status, said = command(f"eval {BOTS}:balance --env CartPole-v1 --episodes 2 --json")
    assert (status, json.loads(said)["mean_return"]) == (0, 500)
    assert command(f"record {BOTS}:winner games.parquet --env {TICTACTOE} --episodes 3")[0] == 0


def test_each_game_draws_one_of_a_league():
    moves = collections.defaultdict(list)

    def named(name):
        return lambda seen, mask: (
            moves[name].append(int(seen["observation"].sum())) or bots.first_free(seen, mask)
        )

    covey.evaluate(bots.first_free, TICTACTOE, opponent=[named("a"), named("b")], episodes=60, envs=1)
    for own in moves.values():  # Each such game takes seven moves, so a league member makes three or four.
        counts = collections.Counter(own)
        assert counts[0] == counts[6] > 5 and counts[1] == counts[5] > 5
    assert len(moves) == 2


def test_a_mapping_gives_each_agent_its_own(fresh):
    seen = collections.defaultdict(set)

    def named(name):
        return lambda observation: seen[name].add(len(observation)) or 0

    env, opponent = "mpe2.simple_tag_v4:parallel_env", {"adversary": named("hunter"), "agent": named("prey")}
    covey.evaluate("random", env, agents=["adversary_0"], opponent=opponent, episodes=1)
    assert seen == {"hunter": {16}, "prey": {14}}
    with pytest.raises(ConfigError, match="played by the policy itself"):
        covey.evaluate("random", env, agents=["agent"], opponent=opponent)


def test_training_against_a_league_is_exact(fresh, shared_ray):
    earlier = covey.train(**fresh(**SMALL))
    settings = SMALL | {"opponent": ["self", "random", earlier.dir, f"{BOTS}:winner", bots.any_free]}
    straight, stopped = covey.train(**fresh(**settings)), stopped_at(256, **fresh(**settings))
    resumed, on_ray = covey.resume(stopped.dir), covey.train(**fresh(**settings, inline=False, processes=2))
    assert (
        straight.weights_sha256 == resumed.weights_sha256 == on_ray.weights_sha256 != earlier.weights_sha256
    )
    assert straight.exact and resumed.exact and on_ray.exact


def test_an_opponent_with_a_generator_of_its_own_is_not_called_exact(fresh):
    result = covey.train(**fresh(**SMALL, opponent=bots.forgetful))
    assert "_generator" in covey.status(result.dir)["inexact_because"][0]


def test_a_stored_opponent_needs_trust_and_moves_with_its_run(command, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    shutil.copy(BOTS, "here/bots.py")
    train = (
        f"train ppo {TICTACTOE} --steps 1024 --epochs 1 --no-preset --eval-every 0 --inline --dir here/run"
    )
    assert command(f"{train} --opponent here/bots.py:winner --opponent random")[0] == 0
    shutil.move("here", "there")
    with open("there/bots.py", "a") as file:
        file.write("EDITED = True\n")
    status, said = command("resume there/run --steps 2048")
    assert status == 2 and "there/bots.py:winner" in said and "--trust" in said
    assert command("resume there/run --steps 2048 --trust")[0] == 0
    assert "opponent" in covey.status("there/run")["inexact_because"][0]


def test_a_tournament_ranks_by_strength(command, fresh):
    run = covey.train(**fresh(**SMALL)).dir
    status, said = command(f"eval random {BOTS}:winner {run} --episodes 30 --json")
    played = json.loads(said)
    assert status == 0 and next(iter(played["ratings"])) == f"{BOTS}:winner"
    ours, theirs = played["outcomes"]["random"][run], played["outcomes"][run]["random"]
    assert list(ours.values()) == list(theirs.values())[::-1] and sum(ours.values()) == 30
    assert "vs 2" in command(f"eval random {BOTS}:winner --env {TICTACTOE} --episodes 2")[1]


def test_ratings_are_those_that_predict_the_scores():
    ratings = ratings_of({"a": {"b": Outcomes(1, 0, 19)}, "b": {"a": Outcomes(19, 0, 1)}})
    assert ratings["b"] == pytest.approx(-ratings["a"])
    assert ratings["b"] - ratings["a"] == pytest.approx(400 * np.log10(19.5 / 1.5))


class Edge:
    def __init__(self, side):
        self.side = side

    def act(self, observation, mask):
        return np.flatnonzero(mask)[self.side]


@pytest.mark.parametrize(("side", "is_exact"), [(0, True), (-1, False)])
def test_a_resume_notices_another_object_as_opponent(side, is_exact, fresh):
    stopped = stopped_at(256, **fresh(**SMALL, opponent=Edge(0), witness=False))
    assert covey.resume(stopped.dir, opponent=Edge(side)).exact == is_exact


def test_in_a_tournament_a_policy_for_one_seat_takes_both(fresh):
    run = covey.train(**fresh(**SMALL, train_agents=["player_1"])).dir
    seats = []
    covey.tournament(
        [run, lambda seen, mask: seats.append(seen["observation"].sum()) or mask.argmax()], episodes=40
    )
    assert seats.count(0) == 20
