"""Why an env cannot be learned: what the check names, and what training says."""

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.actors.envs.symptoms import Symptom
from covey.common.errors import ConfigError
from tests.agents.games import KALAH

BUGS = {
    "constant": Symptom.CONSTANT,
    "deaf": Symptom.DEAF,
    "unrewarded": Symptom.UNREWARDED,
    "unreset": Symptom.UNRESET,
}


class Walk(gym.Env):
    """Ten steps on a line, each paid for by how near it ends to 3."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)

    def __init__(self, bug=None):
        self.bug, self.place, self.episodes, self.total_steps = bug, 0, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.episodes = 0, self.episodes + 1
        if self.bug != "unreset":
            self.place = self.episodes % 3 if self.bug == "curriculum" else 0
        return self.observe(), {}

    def step(self, action):
        self.place += 1 if action or self.bug == "deaf" else -1
        self.time, self.total_steps = self.time + 1, self.total_steps + 1
        reward = 0 if self.bug == "unrewarded" else -abs(self.place - 3)
        return self.observe(), reward, False, self.time == 10, {}

    def observe(self):
        return np.float32([0 if self.bug == "constant" else self.place])


def named_in(lines):
    return [one for one in Symptom for line in lines if line.startswith(one.value.partition("{")[0])]


@pytest.mark.parametrize("bug", [*BUGS, None, "curriculum"])
def test_the_check_names_each_bug_and_no_other(bug, capsys):
    findings = covey.check(Walk, env_args={"bug": bug})
    assert named_in(findings.warnings) == ([BUGS[bug]] if bug in BUGS else [])
    assert ("No faults found" in capsys.readouterr().out) == (bug not in BUGS)
    assert bug != "unreset" or "Walk.place" in findings.warnings[0]


@pytest.mark.parametrize("bug", [*BUGS, None, "curriculum"])
def test_training_says_the_same_once(bug, fresh):
    result = covey.train("ppo", Walk, env_args={"bug": bug}, steps=6_000, epochs=1, **fresh())
    with open(f"{result.dir}/experiment.log") as file:
        log = file.read()
    said = {one: log.count(one.value.partition("{")[0]) for one in Symptom}
    assert said == {one: int(one is BUGS.get(bug)) for one in Symptom}


def test_it_reports_what_random_play_earns():
    findings = covey.check(Walk, env_args={"bug": "deaf"})
    assert (findings.mean_return, findings.mean_length, findings.reward_range) == (-31, 10, (-7, 0))


def test_a_class_without_a_file_is_checked():
    class Local(Walk):
        pass

    assert covey.check(Local).is_restorable
    with pytest.raises(ConfigError, match="takes no 'steps'"):
        covey.check(Local, steps=5)


@pytest.mark.parametrize("env", ["MinAtar/Freeway-v1", "FrozenLake-v1", KALAH])
def test_a_sparse_reward_is_no_missing_one(env):
    assert Symptom.UNREWARDED not in named_in(covey.check(env).warnings)


def test_a_loop_gets_every_evaluation_with_its_own_step(fresh):
    seen = []

    def observe(report):
        if "eval/episodic_return" in report.metrics:
            seen.append((report.steps, report.metrics["eval/episodic_return"]))

    settings = fresh(steps=4_096, eval_every=1_024, eval_episodes=2, epochs=1, observers=[observe])
    with covey.start("ppo", "CartPole-v1", **settings) as run:
        looped = [(report.steps, report.metrics["eval/episodic_return"]) for report in run.evaluations()]
    assert looped == seen and len(looped) == 4 and looped[-1][0] == run.result.steps
    assert run.result.state == "finished"
