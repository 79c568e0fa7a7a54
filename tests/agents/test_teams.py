"""Several learning policies in one run."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import covey
from covey.common.errors import ConfigError
from examples.kuhn import Kuhn, exploitability
from tests.agents.games import TICTACTOE
from tests.cluster.test_on_ray import workers_of
from tests.helpers import reports_of, status_once, stopped_at


class Office(ParallelEnv):
    """Unlike agents, each paid for its own answer to what it sees. The clerks' masks forbid one wrong one."""

    def __init__(self):
        self.possible_agents, self.metadata = ["clerk_0", "pilot", "clerk_1"], {"name": "office"}

    def observation_space(self, agent):
        return (
            spaces.Box(-1, 1, (1,), np.float64) if agent == "pilot" else spaces.Dict(task=spaces.Discrete(3))
        )

    def action_space(self, agent):
        return spaces.Box(0, 10, (1,)) if agent == "pilot" else spaces.Discrete(3, start=1)

    def state(self):
        return np.array([self.time, self.wind])

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.draws = self.possible_agents[:], 0, np.random.default_rng(seed)
        return self.observe()

    def observe(self):
        self.wind, self.tasks = (
            self.draws.uniform(-1, 1),
            {one: self.draws.integers(3) for one in ("clerk_0", "clerk_1")},
        )
        seen = {"pilot": np.array([self.wind])} | {one: {"task": task} for one, task in self.tasks.items()}
        masks = {one: {"action_mask": np.arange(3) != (task + 1) % 3} for one, task in self.tasks.items()}
        return seen, {"pilot": {}} | masks

    def step(self, actions):
        assert all(actions[one] - 1 != (task + 1) % 3 for one, task in self.tasks.items())
        rewards = {one: float(actions[one] - 1 == task) for one, task in self.tasks.items()}
        rewards["pilot"] = -abs(float(actions["pilot"][0]) - 5 - 3 * self.wind)
        self.time += 1
        (seen, infos), ends = self.observe(), dict.fromkeys(self.agents, self.time == 5)
        self.agents = [] if self.time == 5 else self.agents
        return seen, rewards, dict.fromkeys(ends, False), ends, infos


SMALL = {
    "algorithm": "ppo",
    "env": Office,
    "envs_per_actor": 12,
    "rollout_steps": 16,
    "steps": 1_536,
    "hidden": [16],
}
REPLAY = {"warmup_steps": 100, "batch_size": 32, "samples_per_insert": 4}
MIXES = {
    "ppo and dqn": {"policy": {"clerk": {"algorithm": "dqn", "prioritized": True, **REPLAY}}},
    "sac and a central critic": {
        "policy": {"pilot": {"algorithm": "sac", **REPLAY}, "clerk": {"central_value": True}}
    },
    "memory and a pool": {
        "opponent": "self",
        "memory": "gru",
        "memory_size": 8,
        "sequence_length": 8,
        "policy": {"clerk": {"algorithm": "dqn", "burn_in": 2, "feed_previous": True, **REPLAY}},
    },
    "in turns": {
        "env": TICTACTOE,
        "preset": "off",
        "policies": ["player_1", "player_2"],
        "policy": {"player_2": {"algorithm": "dqn", **REPLAY}},
    },
}


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams") / "office"
    policy = {"clerk": covey.DQN(gamma=0, warmup_steps=200), "pilot": {"initial_std": 0.3}}
    settings = {"steps": 24_000, "gamma": 0, "envs_per_actor": 24, "rollout_steps": 32, "inline": True}
    return covey.train("ppo", Office, policy=policy, dir=folder, progress=False, **settings)


def test_unlike_agents_each_learn_their_own_task(office):
    played = covey.evaluate(office.dir)
    assert played.policy_returns["clerk"] == 5 and played.policy_returns["pilot"] > -3
    assert played.mean_return == pytest.approx(np.mean(list(played.policy_returns.values())))
    tags = {tag for report in reports_of(office.dir) for tag in report}
    assert {"eval/episodic_return/pilot", "charts/episodic_return/clerk", "replay/fill/clerk"} <= tags


def test_one_is_picked_by_its_name(office, tmp_path, command):
    clerk = covey.load_policy(office.dir, policy_name="clerk")
    assert [clerk.act({"task": task}, np.ones(3)) for task in range(3)] == [1, 2, 3]
    assert office.policy.policies["pilot"].act([0.5]) == pytest.approx(6.5, abs=1)
    assert covey.evaluate(office.dir, policy_name="clerk").mean_return == 5
    assert command(f"export {office.dir} pilot.onnx --policy pilot")[0] == 0
    assert command(f"record {office.dir} pilot.parquet --policy pilot --episodes 2")[0] == 0
    for line in (
        f"export {office.dir} all.onnx",
        f"record {office.dir} all.parquet",
        f"eval {office.dir} --policy x",
    ):
        status, said = command(line)
        assert status == 2 and "clerk" in said and "pilot" in said
    with pytest.raises(ConfigError, match="Pick one"):
        office.policy.act([0.5])


def test_each_has_its_own_best(office):
    for name in ("clerk", "pilot"):
        tag = f"eval/episodic_return/{name}"
        _, steps = max((report[tag], report["step"]) for report in reports_of(office.dir) if tag in report)
        assert covey.load_policy(office.dir, "best", policy_name=name).steps == steps


def test_a_new_run_starts_from_all_of_them(office, fresh):
    further = covey.train(**fresh(init_from=office.dir, env=Office, steps=1_000))
    assert covey.evaluate(further.dir).policy_returns["clerk"] == 5


@pytest.mark.parametrize("mix", MIXES)
def test_a_resume_gives_the_same_bits(mix, fresh):
    settings = SMALL | MIXES[mix] | {"eval_every": 512, "eval_episodes": 2}
    straight, stopped = covey.train(**fresh(**settings)), stopped_at(700, **fresh(**settings))
    resumed = covey.resume(stopped.dir)
    assert resumed.exact and resumed.weights_sha256 == straight.weights_sha256 != stopped.weights_sha256
    for name, policy in straight.policy.policies.items():
        assert policy.weights_sha256 != stopped.policy.policies[name].weights_sha256


@pytest.mark.parametrize(
    "mix", ["ppo and dqn", *(pytest.param(one, marks=pytest.mark.slow) for one in list(MIXES)[1:])]
)
def test_one_hash_inline_on_ray_and_through_a_kill(mix, fresh, shared_ray):
    settings = SMALL | MIXES[mix] | {"checkpoint_every": 400}
    inline, victims = covey.train(**fresh(**settings)), ["learner", "actor"]
    with covey.start(**fresh(**settings, inline=False, processes=2)) as run:
        for report in run:
            if victims and report.steps > 1_200 - 300 * len(victims):
                status_once(run.dir, lambda status: status["recoveries"] == 2 - len(victims))
                os.kill(workers_of(run.dir)[victims.pop(), 0], signal.SIGKILL)
    assert run.result.recoveries == 2 and run.result.exact
    assert run.result.weights_sha256 == inline.weights_sha256


def test_they_learn_under_async(fresh, shared_ray):
    settings = SMALL | MIXES["ppo and dqn"] | {"gamma": 0, "steps": 6_000, "actors": 2}
    result = covey.train(**fresh(**settings, inline=False, schedule="async"))
    assert covey.evaluate(result.dir).policy_returns["clerk"] == 5


def test_a_config_gives_one_its_own_settings_and_a_resume_can_change_them(command, tmp_path):
    (tmp_path / "team.toml").write_text(
        f'algorithm = "ppo"\nenv = "{__file__}:Office"\ngamma = 0.5\nsteps = 2000\ninline = true\n'
        '[policy.clerk]\nalgorithm = "dqn"\nlearning-rate = 0.01\n[policy.pilot]\ngamma = 0.7\n'
    )
    assert command("train --config team.toml --dir run")[0] == 0
    assert command("resume run --steps 4000 --max-grad-norm 2")[0] == 0
    with covey.start(dir="run", resume=True) as run:
        clerk, pilot = run.settings["policy"].values()
    assert (clerk["algorithm"], clerk["gamma"], clerk["learning_rate"], pilot["gamma"]) == (
        "dqn",
        0.5,
        0.01,
        0.7,
    )
    assert clerk["max_grad_norm"] == pilot["max_grad_norm"] == 2
    assert "policy.pilot.max_grad_norm was 0.5" in " ".join(covey.status("run")["inexact_because"])
    status, said = command("resume run --steps 6000 --hidden 8")
    assert status == 2 and "policy.clerk.hidden" in said


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"policies": ["clerk"]}, "two names or more"),
        ({"policies": ["clerk", "clerk_0"]}, "has another policy too"),
        ({"policy": {"nurse": {}}}, "No agent's name"),
        ({"policy": {"pilot": {"algorithm": "dqn"}}}, "For the policy 'pilot': DQN needs Discrete"),
        ({"policy": {"pilot": {"seed": 3}}}, "setting of the whole run"),
        ({"policy": {"a": {"agents": ["pilot", "clerk_0"]}}}, "would share one policy"),
        ({"opponent": "random"}, "Every agent has a policy"),
        ({"env": "CartPole-v1", "policy": {"a": {}}}, "has one agent"),
    ],
)
def test_a_mistake_is_named(settings, complaint, fresh):
    with pytest.raises(ConfigError, match=complaint):
        covey.train(**fresh(**SMALL | settings))


def test_a_stored_policy_runs_no_code_without_trust(command, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef net(shape):\n    return nn.Linear(shape[0], 4)\n"
    )
    settings = SMALL | {
        "steps": 192,
        "policy": {"pilot": {"network": "net.py:net"}},
        "inline": True,
        "dir": "run",
    }
    covey.train(**settings)
    (tmp_path / "elsewhere").mkdir()
    for name in ("net.py", "run"):
        (tmp_path / name).rename(tmp_path / "elsewhere" / name)
    with open("elsewhere/net.py", "a") as file:
        file.write("open('ran', 'w').close()\n")
    for line in (
        "eval elsewhere/run",
        "eval elsewhere/run --policy pilot",
        "resume elsewhere/run --steps 400",
    ):
        status, said = command(line)
        assert status == 2 and "--trust" in said and not (tmp_path / "ran").exists()


def test_kuhn_poker_has_its_known_exploitabilities():
    equilibrium = {(0, "p"): 1 / 3, (1, "b"): 1 / 3, (1, "pb"): 1 / 3, (2, "p"): 1, (2, "b"): 1, (2, "pb"): 1}
    assert exploitability(lambda card, moves: equilibrium.get((card, moves), 0)) == pytest.approx(0)
    assert exploitability(lambda card, moves: 0.5) == pytest.approx(11 / 24)
    assert not covey.check(Kuhn).errors


class Sloppy(Office):
    def observe(self):
        seen, infos = super().observe()
        return seen | {"pilot": np.array([np.nan if self.time else 0])}, infos


def test_the_check_tries_each_kind_of_agents(fresh):
    assert any("pilot" in error and "NaN" in error for error in covey.check(Sloppy).errors)
    with pytest.raises(covey.EnvError, match="'pilot', observation is NaN"):
        covey.train(**fresh(**SMALL | {"env": Sloppy}))


class PartTime(Office):
    """The pilot is in every second game, and always earns -5."""

    def reset(self, seed=None, options=None):
        seen, infos = super().reset(seed)
        self.agents = [one for one in self.agents if one != "pilot" or seed % 2]
        return tuple({one: given[one] for one in self.agents} for given in (seen, infos))

    def step(self, actions):
        seen, rewards, *rest = super().step({"pilot": [0]} | actions)
        return tuple({one: given[one] for one in actions} for given in (seen, rewards | {"pilot": -1}, *rest))


def test_a_game_that_a_policy_sat_out_does_not_count_for_it(fresh):
    result = covey.train(**fresh(**SMALL | {"env": PartTime, "steps": 200}))
    assert covey.evaluate(result.dir).policy_returns["pilot"] == -5


class Visits(ParallelEnv):
    """The guest comes to about half of the games, earns 3 in them, and always sees the same."""

    def __init__(self):
        self.possible_agents, self.metadata = ["host", "guest"], {"name": "visits"}

    def observation_space(self, agent):
        return spaces.Discrete(2 if agent == "host" else 3)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        is_visited = np.random.default_rng(seed).integers(2)
        self.agents = self.possible_agents[: 1 + is_visited]
        return {one: is_visited * (one == "host") for one in self.agents}, {one: {} for one in self.agents}

    def step(self, actions):
        self.agents, rewards = [], {one: 3.0 if one == "guest" else float(actions[one]) for one in actions}
        return *(dict.fromkeys(actions, 0), rewards), *(
            dict.fromkeys(actions, one) for one in (True, False, {})
        )


def test_a_policy_is_judged_by_its_own_games_and_its_own_observations(train):
    result = train(**SMALL | {"env": Visits, "steps": 2_500})
    alone = covey.evaluate(result.dir, policy_name="guest", episodes=40)
    assert alone.mean_return == covey.evaluate(result.dir, episodes=40).policy_returns["guest"] == 3
    assert 10 < alone.episodes < 30
    said = Path(result.dir, "experiment.log").read_text()
    assert (
        said.count("never changed") == said.count("Of the policy 'guest': The observation never changed") == 1
    )
