"""Whole runs with several agents."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pettingzoo
import pyarrow.parquet as pq
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

import covey
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.schedules.self_play import PolicySnapshot, Pool, SelfPlay
from covey.cluster.workers.messages import ActorReport
from covey.common.state import decode
from covey.serve import Inferer
from examples.connect_four import Columns
from tests.agents.games import KALAH, SPREAD, TICTACTOE, Crowd, Signal, Turns
from tests.helpers import ROOT, launch, series, status_once, stopped_at

SLOW = pytest.mark.slow
SMALL = {"preset": "off", "hidden": [16], "envs_per_actor": 6, "rollout_steps": 16, "seed": 1}
PPO = {"algorithm": "ppo", **SMALL, "epochs": 2, "minibatch_size": 96}
DQN = {"algorithm": "dqn", **SMALL, "warmup_steps": 100, "batch_size": 32, "samples_per_insert": 2}
POOL = {"actors": 2, "self_play_pool": 3, "self_play_every": 150}


@pytest.mark.parametrize(
    "settings",
    [
        PPO | POOL | {"env": TICTACTOE},
        DQN | POOL | {"env": Turns, "agent_id": True, "prioritized": True},
        PPO | POOL | {"env": Crowd, "opponent": "self", "memory": "gru", "feed_previous": True},
        PPO | {"env": Crowd, "central_value": True, "train_agents": ["agent_0", "agent_1"]},
        pytest.param(DQN | {"env": Crowd, "memory": "lstm", "sequence_length": 12, "burn_in": 2}, marks=SLOW),
        pytest.param(PPO | {"env": SPREAD, "central_value": True, "compile": True}, marks=SLOW),
        pytest.param(
            PPO | {"env": Turns, "central_value": True, "memory": "gru", "vtrace": True}, marks=SLOW
        ),
    ],
)
def test_a_stopped_run_resumes_to_the_same_bits(train, fresh, settings):
    settings = settings | {"steps": 1_500}
    whole, resumed = train(**settings), covey.resume(stopped_at(800, **fresh(**settings)).dir)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)
    assert whole.updates and series(whole.dir, "charts/elo")[-1:] == series(resumed.dir, "charts/elo")[-1:]


@pytest.mark.parametrize("base", [PPO, pytest.param(DQN, marks=SLOW)])
def test_self_play_gives_one_hash_inline_on_ray_and_through_a_kill(shared_ray, train, fresh, base):
    settings = base | POOL | {"env": TICTACTOE, "steps": 2_500, "checkpoint_every": 700}
    with covey.start(**fresh(**settings, inline=False)) as run:
        workers = status_once(run.dir, lambda status: len(status["workers"]) >= 3)["workers"]
        next(report for report in run if report.steps > 1_200)
        os.kill(next(one["pid"] for one in workers if one["role"] == "actor"), signal.SIGKILL)
        list(run)
    assert (run.result.recoveries, run.result.exact) == (1, True)
    assert run.result.weights_sha256 == train(**settings).weights_sha256


@SLOW
@pytest.mark.parametrize(
    "base",
    [
        # Without the entropy bonus and the larger rounds, its score falls on either side of the bar.
        PPO | {"steps": 60_000, "envs_per_actor": 24, "entropy_weight": 0.2},
        DQN | {"steps": 30_000, "samples_per_insert": 8, "n_step": 1},
    ],
)
def test_self_play_learns_under_the_async_schedule(shared_ray, train, base):
    settings = base | POOL | {"hidden": [64], "learning_rate": 3e-3}
    result = train(**settings, env=TICTACTOE, schedule="async", inline=False)
    assert covey.evaluate(result.policy, episodes=1_000).mean_return > 0.45
    assert len(saved_with_schedule(result.dir, "pool")["members"]) == 3 and series(result.dir, "charts/elo")


def saved_with_schedule(folder, key):
    file = sorted(Path(folder).glob("checkpoints/*/schedule.safetensors"))[-1]
    return decode(file.read_bytes(), "a test")[key]


@pytest.fixture(scope="module")
def self_played(tmp_path_factory):
    settings = PPO | {"envs_per_actor": 16, "hidden": [64], "learning_rate": 5e-3, "self_play_pool": 4}
    quiet = {"dir": tmp_path_factory.mktemp("games") / "run", "inline": True, "progress": False}
    return covey.train(**settings, **quiet, env=TICTACTOE, steps=12_000, eval_every=6_000, agent_id=True)


def test_self_play_beats_random_play_and_its_own_past(self_played):
    (_, wins), (_, first), (_, second) = (
        series(self_played.dir, f"eval/win_rate{seat}")[-1] for seat in ("", "/player_1", "/player_2")
    )
    assert wins == pytest.approx((first + second) / 2) and first > 0.75 and second > 0.45
    assert series(self_played.dir, "charts/elo")[-1][1] > 30
    members = saved_with_schedule(self_played.dir, "pool")["members"]
    assert len(members) == 4 and members[-1]["steps"] > 11_000


def test_eval_reports_each_seat_against_any_opponent(self_played, command, train):
    status, output = command(f"eval {self_played.dir} --episodes 40 --json")
    result = json.loads(output)
    outcomes = result["outcomes"]
    assert status == 0 and {seat: sum(own.values()) for seat, own in outcomes.items()} == dict.fromkeys(
        outcomes, 20
    )
    assert sum(result["returns"]) == sum(own["wins"] - own["losses"] for own in outcomes.values()) > 10
    returns = []
    for seed in range(8):  # An untrained policy fills the board in one order, which may happen to be good.
        untrained = train(**PPO | {"seed": seed}, env=TICTACTOE, steps=1)
        returns += covey.evaluate(untrained.dir, episodes=20, opponent=self_played.policy).returns
    assert np.mean(returns) < -0.1
    assert (
        f"As player_2, against {self_played.dir}: "
        in command(f"eval {untrained.dir} --opponent {self_played.dir}")[1]
    )
    one_by_one = covey.evaluate(self_played.dir, episodes=12, opponent="self", envs=1)
    assert one_by_one == covey.evaluate(self_played.dir, episodes=12, opponent="self")


def test_a_stored_policy_is_the_opponent_and_a_change_of_it_is_noticed(self_played, train, fresh, tmp_path):
    covey.export(self_played.dir, file := tmp_path / "rival.safetensors")
    settings = DQN | {"env": TICTACTOE, "train_agents": "player_2", "steps": 600, "log_every": 600}
    strong, weak = train(**settings, opponent=file), train(**settings)
    (_, against_strong), (_, against_weak) = (series(run.dir, "charts/win_rate")[0] for run in (strong, weak))
    assert against_strong < against_weak
    assert covey.resume(strong.dir, steps=700).exact
    covey.export(weak.dir, file)
    assert not covey.resume(strong.dir, steps=800).exact
    assert "the opponent has changed" in Path(strong.dir, "experiment.log").read_text()


def test_an_edit_of_an_opponents_code_is_noticed_and_another_eval_opponent_is_another_task(train, tmp_path):
    code, rival = tmp_path / "net.py", tmp_path / "rival.safetensors"
    code.write_text("import torch\ndef net(shape):\n    return torch.nn.Linear(shape[0], 4)")
    own = {name: value for name, value in PPO.items() if name != "hidden"} | {"network": f"{code}:net"}
    covey.export(train(**own, env=Turns, steps=1).dir, rival)
    judged = train(**PPO, env=Turns, steps=96, eval_opponent=rival, eval_every=96, eval_episodes=2)
    trained = train(**PPO, env=Turns, steps=96, opponent=rival)
    code.write_text(code.read_text() + ".requires_grad_(True)")
    assert not covey.resume(trained.dir, steps=192).exact
    assert covey.resume(judged.dir, steps=192).exact and saved_with_schedule(judged.dir, "task_since") == 96


def test_an_opponent_keeps_its_mask_when_the_policy_has_none(train):
    class OnlyFirstIsFree(Crowd):
        def _acts(self, agent, action):
            super()._acts(agent, (self.clock + 1) % 4 if agent == "agent_0" else action)

    assert (
        train(**PPO, env=OnlyFirstIsFree, train_agents="agent_0", action_mask=False, steps=200).env_errors
        == 0
    )


class Folding(Turns):
    """In half of the games agent_1 wins before it has moved, and in the others it loses."""

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.agents, self.folds = ["agent_0", "agent_1"], seed % 2
        self._seat(self.agents)
        self.agent_selection = "agent_0"

    def step(self, action):
        if action is None:
            return self._was_dead_step(action)
        if self.folds or self.agent_selection == "agent_1":
            self.rewards = {"agent_0": 1 - 2 * self.folds, "agent_1": 2 * self.folds - 1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.agent_selection = "agent_1"


def test_a_game_that_ends_before_the_agents_turn_counts_in_its_return(train):
    result = train(**PPO, env=Folding, env_args={"agents": 2}, train_agents="agent_1", steps=96, log_every=96)
    [(_, mean)], [(_, wins)] = (
        series(result.dir, f"charts/{tag}") for tag in ("episodic_return", "win_rate")
    )
    assert mean == pytest.approx(2 * wins - 1) and 0.3 < wins < 0.7


class Picky(Signal):
    """Its spaces come with the reset. Only one agent has a mask, in Gymnasium's form for a MultiDiscrete."""

    def action_space(self, agent):
        return spaces.MultiDiscrete([2, 3], seed=self.clock)

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], {"right": {"action_mask": (np.int8([0, 1]), np.int8([0, 0, 1]))}}

    def step(self, actions):
        assert actions["right"].tolist() == [1, 2]
        seen, infos = self.reset()
        ended, self.agents = dict.fromkeys(self.agents, True), []
        return seen, dict.fromkeys(ended, 0), dict.fromkeys(ended, False), ended, infos


def turns_in_parallel_form():
    return turn_based_aec_to_parallel(pettingzoo.make("aec", TICTACTOE))


@pytest.mark.parametrize("env", [Picky, turns_in_parallel_form])
def test_envs_in_unusual_but_legal_forms_train(train, env):
    result = train(**PPO, env=env, steps=100)
    assert result.exact and result.updates and not result.env_errors


def test_an_env_that_holds_box2d_bodies_trains(train):
    """SWIG's classes have no `__module__`."""
    result = train(**PPO, env="sisl/multiwalker-v10", steps=100)
    assert result.updates and not result.env_errors


def test_a_rating_settles_where_its_score_says():
    pool, rival = Pool(), PolicySnapshot(0, 100.0, {})
    self_play = SelfPlay(RunConfig(), None, pool)
    for _ in range(100):
        self_play.rate(rival, ActorReport(0, 0, 0, {}, {}, {}, {}, against_snapshot=(1_000.0, 1_100)), {})
    assert pool.elo == pytest.approx(500, abs=1)  # Odds of ten to one are 400 points.


QUICK = {"preset": "off", "hidden": [16], "learning_rate": 1e-2, "envs_per_actor": 16, "rollout_steps": 8}


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [
        ("ppo", {"steps": 1_500, "central_value": True}),
        ("dqn", {"steps": 1_500, "warmup_steps": 100, "batch_size": 32, "samples_per_insert": 4}),
        ("sac", {"steps": 900, "warmup_steps": 100, "batch_size": 32, "samples_per_insert": 8}),
    ],
)
def test_one_policy_learns_what_each_agent_is_for(train, algorithm, more):
    policy = train(
        algorithm, Signal, **QUICK, **more, agent_id=True, env_args={"continuous": algorithm == "sac"}
    ).policy
    actions = [policy.act(policy.observation_of(agent, np.zeros(2))) for agent in policy.agents]
    assert actions == pytest.approx([0, 1], abs=0.25)
    assert covey.evaluate(policy).mean_return == pytest.approx(
        1 - abs(actions[0]) / 2 - abs(1 - actions[1]) / 2
    )
    with pytest.raises(covey.ConfigError, match="observation_of"):
        policy.act(np.zeros(2))


def test_each_agent_has_a_memory_of_its_own_also_as_an_opponent(train):
    result = train("ppo", Signal, **QUICK, env_args={"cue": True}, memory="gru", memory_size=8, steps=4_000)
    assert covey.evaluate(result.dir, episodes=30).mean_return == 1
    # Only an opponent that remembers its own cue can draw.
    draws = [own.draws for own in covey.evaluate(result.dir, episodes=60, opponent="self").outcomes.values()]
    assert sum(draws) > 50


def test_a_central_value_explains_what_the_agents_cannot_see(train):
    settings = QUICK | {"env": Hidden, "steps": 2_500, "log_every": 500}
    blind, central = (train("ppo", **settings, central_value=is_on) for is_on in (False, True))
    explained = [series(run.dir, "losses/explained_variance")[-1][1] for run in (blind, central)]
    assert explained[0] < 0.2 and explained[1] > 0.9
    assert central.policy.value(np.zeros(2)) == pytest.approx(5, abs=1.5)
    assert central.policy._file.weights.keys() == blind.policy._file.weights.keys()


class Hidden(Signal):
    def reset(self, seed=None, options=None):
        self.prize = 10 * (seed % 2)
        return super().reset(seed)

    def state(self):
        return [self.prize]

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, dict.fromkeys(rewards, self.prize), *rest


def test_steps_and_returns_are_those_of_single_agents(train):
    result = train(**PPO, env=SPREAD, env_args={"max_cycles": 4}, steps=96, log_every=96)
    assert result.steps == 96 and result.episodes == 24
    assert series(result.dir, "charts/episodic_length") == [(96, 4)]
    assert covey.evaluate(result.dir, episodes=3).lengths == (4, 4, 4)


@pytest.mark.parametrize("env", [Crowd, Turns])
def test_a_recording_has_an_episode_for_each_agent_and_can_be_fitted(train, tmp_path, env):
    result, file = train(**PPO, env=env, steps=1, agent_id=True), tmp_path / "games.parquet"
    played = covey.record(result.dir, file, episodes=20, max_steps=6)
    rows = pq.read_table(file).to_pylist()
    episodes = {}
    for row in rows:
        episodes.setdefault(row["eps_id"], []).append(row)
    assert played.episodes == len(episodes) and sum(played.lengths) == len(rows)
    assert len(episodes) > 30 if env is Crowd else len(episodes) == 20
    for own in episodes.values():
        assert [row["t"] for row in own] == list(range(len(own)))
        assert [row["terminateds"] or row["truncateds"] for row in own] == [False] * (len(own) - 1) + [True]
        assert len({row["obs"]["agent_id"] for row in own}) == 1
    fitted = covey.fit("dqn", file, epochs=1, hidden=[8], dir=tmp_path / "fit", progress=False)
    assert (
        fitted.policy.agents == result.policy.agents and covey.evaluate(fitted.dir, episodes=2).episodes == 2
    )


def test_it_is_exported_and_served(self_played, tmp_path):
    covey.export(self_played.dir, tmp_path / "game.onnx")
    board, mask = np.zeros((3, 3, 2), np.int8), np.array([0, 1, 1, 0, 0, 1, 1, 1, 0], np.int8)
    board[[0, 1], [0, 0], 0] = board[[1, 2], [1, 2], 1] = 1
    seen = {
        "observation.observation": board,
        "observation.action_mask": mask,
        "action_mask": mask.astype(bool),
    }
    answers = Inferer(tmp_path / "game.onnx").infer(
        {seat: seen | {"observation.agent_id": seat} for seat in (0, 1)}
    )
    policy = self_played.policy
    for seat, agent in enumerate(policy.agents):
        action = policy.act(policy.observation_of(agent, {"observation": board, "action_mask": mask}))
        assert answers[seat]["action"] == action and mask[action]


def test_the_example_game_is_played_in_the_terminal(train):
    result = train(**PPO, env=KALAH, steps=1)
    process = launch(ROOT / "examples/kalah.py", result.dir, stdin=subprocess.PIPE)
    output = process.communicate("x\n" + "1\n2\n3\n4\n5\n6\n" * 100, timeout=120)[0]
    *_, yours, _, _, theirs = output.rstrip(".\n").split()
    assert process.returncode == 0 and "none of them" in output and int(yours) + int(theirs) == 48


def test_the_example_network_sees_what_surrounds_the_square_where_a_stone_lands():
    env, network = pettingzoo.make("aec", "classic/connect_four-v3"), Columns({"observation": (6, 7, 2)})
    network.judge = torch.nn.Identity()
    env.reset()
    for column in (2, 2, 3, 2):
        env.step(column)
    boards = torch.as_tensor(env.last()[0]["observation"]).expand(2, -1, -1, -1)
    windows = network({"observation": boards}).reshape(2, 7, 7, 7, 3)
    # Around the square on top of column 3: 1 is an own stone, 2 the other's, 3 free, and 0 off the board.
    assert (windows[1, 3] @ torch.tensor([1.0, 2, 3]))[2:6, 2:5].tolist() == [
        [2, 3, 3],
        [2, 3, 3],
        [1, 1, 3],
        [0, 0, 0],
    ]


def test_an_attribute_is_set_on_the_env_behind_pettingzoos_wrappers(fresh):
    with covey.start(**fresh(**PPO, env=SPREAD, steps=300, log_every=96)) as run:
        run.set_env_attr("max_cycles", 2)
        list(run)
    assert series(run.dir, "charts/episodic_length")[-1][1] == 2


def test_check_reports_the_agents(command):
    status, output = command("check mpe/simple_tag-v4")
    assert status == 0 and "in parallel" in output and "agent_0: observes Box(-inf, inf, (14,)" in output
    assert "adversary, agent; the rows below are of adversary" in output
    status, output = command(f"check {KALAH}")
    assert status == 0 and "in turns" in output and "from observation.action_mask" in output
    assert "No faults found" in output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"env": "mpe/simple_tag-v4", "policy": {"all": {"agents": ["a"]}, "none": {"agents": []}}},
            "'none' has no agents",
        ),
        (
            {"env": "mpe/simple_tag-v4", "train_agents": "adv", "opponent": "self"},
            "one policy takes every seat",
        ),
        ({"env": "classic/tictacto-v3"}, "classic/tictactoe-v3"),
        ({"train_agents": "agnet_1"}, "No agent's name is or begins with 'agnet_1'.*agent_1"),
        ({"train_agents": "agent", "opponent": "random"}, "No agent is left for an opponent"),
        ({"opponent": "randum"}, "An opponent is 'random', 'self', a run or a policy file"),
        ({"envs_per_actor": 4}, "Give a multiple of 3, such as 6"),
        ({"self_play_pool": 3}, "no effect unless the opponent is 'self'"),
        ({"wrappers": "FlattenObservation"}, "is for Gymnasium envs"),
        ({"env_args": {"max_episode_steps": 3}}, "such as max_cycles"),
        ({"action_mask_from": "method"}, "does not work with PettingZoo"),
        ({"env": TICTACTOE, "central_value": True}, r"central_value needs state\(\)"),
        ({"env": "CartPole-v1", "central_value": True}, "central_value is for PettingZoo envs"),
        ({"env": "CartPole-v1", "opponent": "self"}, "opponent is for PettingZoo envs"),
    ],
)
def test_what_cannot_work_is_refused(train, settings, message):
    with pytest.raises(covey.ConfigError, match=message):
        train(**{"algorithm": "ppo", "env": Crowd, **settings})


def test_an_opponent_of_other_spaces_is_refused(self_played, train):
    with pytest.raises(covey.ConfigError, match="The opponent cannot play south"):
        train("ppo", KALAH, opponent=self_played.dir)
