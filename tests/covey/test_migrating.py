"""What someone types who comes from Stable-Baselines3 or RLlib, and the page that is for them."""

import inspect
import re
from pathlib import Path

import pytest

import covey
from covey.cli.flags import flag_of
from covey.cluster.planning.merging import built_in_names
from covey.cluster.planning.run_config import RunConfig
from covey.common.settings.foreign_names import COUNTERPARTS
from tests.helpers import ROOT

PAGE = (ROOT / "docs/migrating.md").read_text()


@pytest.mark.parametrize(
    ("algorithm", "foreign", "own"),
    [
        ("ppo", "lr", "learning_rate"),
        ("dqn", "tau", "polyak_rate"),
        ("ppo", "ent_coef", "entropy_weight"),
        ("ppo", "n_steps", "rollout_steps"),
        ("dqn", "n_steps", "n_step"),
        ("ppo", "clip_range", "clip"),
        ("dqn", "buffer_size", "replay_capacity"),
        ("dqn", "learning_starts", "warmup_steps"),
        ("ppo", "total_timesteps", "steps"),
        ("ppo", "batch_size", "minibatch_size"),
        ("ppo", "train_batch_size", "rollout_steps"),
        ("dqn", "train_batch_size", "batch_size"),
        ("ppo", "lambda_", "gae_lambda"),
        ("sac", "ent_coef", "temperature"),
        ("ppo", "max_episode_steps", "env_args"),
    ],
)
def test_a_foreign_name_is_answered_with_coveys(command, algorithm, foreign, own):
    status, said = command(f"train {algorithm} CartPole-v1 {flag_of(foreign)} 1")
    assert status == 2 and f"Covey's name for it is {flag_of(own)}." in said
    answer = f"Covey's name for it is '{own}'."
    Path("a.toml").write_text(f"{foreign} = 1")
    assert answer in command(f"train {algorithm} CartPole-v1 --config a.toml")[1]
    with pytest.raises(covey.ConfigError, match=answer):
        covey.train(algorithm, "CartPole-v1", **{foreign: 1})
    with pytest.raises(covey.ConfigError, match=answer):
        getattr(covey, algorithm.upper())(**{foreign: 1})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train ppo CartPole-v1 --tau 0.1", "--polyak-rate, which does not apply here"),
        ("train dqn CartPole-v1 --target-update-interval=500", "--target-every. It counts updates"),
        ("train dqn CartPole-v1 --no-double-q", "is --double."),
        ("fit ppo a.parquet --batch-size 64", "is --minibatch-size."),
        ("fit ppo a.parquet --config a.toml", "is 'minibatch_size'."),
        ("fit dqn a.parquet --n-epochs 3", "is --epochs."),
    ],
)
def test_the_answer_fits_the_command(command, line, words):
    Path("a.toml").write_text("batch_size = 64")
    status, said = command(line)
    assert status == 2 and words in said


def test_a_setting_of_the_run_is_sent_to_train():
    for name in ("rollout_steps", "n_steps"):
        with pytest.raises(covey.ConfigError, match=r"covey.train\(PPO\(...\), env, rollout_steps="):
            covey.PPO(**{name: 32})
    for name in RunConfig.model_fields:
        with pytest.raises(covey.ConfigError, match="goes to train"):
            covey.DQN(**{name: 1})


def test_an_algorithm_may_have_a_foreign_name_for_its_own(train):
    class Mine(covey.PPO):
        tau: float = 0.1

    assert train(Mine(tau=0.2), "CartPole-v1", steps=1, rollout_steps=2).state == "finished"


def test_the_page_has_each_foreign_name_in_the_row_of_its_setting():
    rows = [set(re.findall(r"`(\w+)", line)) for line in PAGE.splitlines() if line.startswith("|")]
    for setting, foreign, _ in COUNTERPARTS:
        assert setting in built_in_names()
        for name in set(foreign.split()) - {"lambda"}:
            assert any({setting, name} <= row for row in rows), name


def defaults_on_the_page(algorithm, column):
    """From cells such as "`lr` = 5e-5", in the table under that algorithm's heading."""
    section = PAGE.partition(f"\n## {algorithm}\n")[2].partition("\n## ")[0]
    cells = [line.split("|")[1 + column] for line in section.splitlines() if line.startswith("|")]
    words = {"on": True, "off": False, "none": None}
    found = re.findall(r"`(\w+)` = (on|off|none|\d[\d,.e-]*(?<![,.]))(?=[,;]? |$)", " | ".join(cells))
    assert len(found) >= 8
    return {name: words[text] if text in words else float(text.replace(",", "")) for name, text in found}


@pytest.mark.parametrize("kind", [covey.PPO, covey.DQN])
def test_coveys_defaults_on_the_page_are_true(kind):
    real = dict(RunConfig(**kind.run_defaults)) | dict(kind())
    stated = defaults_on_the_page(kind.__name__, 0)
    assert stated == {name: real[name] for name in stated}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_so_are_those_of_stable_baselines3(algorithm):
    real = inspect.signature(getattr(pytest.importorskip("stable_baselines3"), algorithm)).parameters
    stated = defaults_on_the_page(algorithm, 1)
    assert stated == {name: real[name].default for name in stated}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_so_are_those_of_rllib(algorithm):
    real = getattr(pytest.importorskip(f"ray.rllib.algorithms.{algorithm.lower()}"), f"{algorithm}Config")()
    stated = defaults_on_the_page(algorithm, 2)
    assert stated == {name: getattr(real, name) for name in stated}
