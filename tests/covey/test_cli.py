import json
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

import covey
from covey.cli import main
from tests.helpers import ROOT, WAREHOUSE, finish, launch


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        status = main(shlex.split(line))
        return status, *capsys.readouterr()

    return run


def test_train_status_eval_and_resume(cli):
    flags = (
        "--env-arg size=4 --steps 2k --gamma=0.9 --hidden 16 8 --normalize_rewards --inline --eval-every 1e3"
    )
    status, out, err = cli(f"train PPO {WAREHOUSE} {flags} --no-eval-stochastic --dir a")
    assert (status, err) == (0, "The learner runs on the CPU.\n")
    assert "tensorboard --logdir a" in out
    config = tomllib.loads(Path("a/config.toml").read_text())
    given = {
        "steps": 2_000,
        "gamma": 0.9,
        "hidden": [16, 8],
        "normalize_rewards": True,
        "env_args": {"size": 4},
    }
    assert (
        config.items() >= {**given, "algorithm": "ppo", "learner_threads": 1, "anneal_steps": 2_000}.items()
    )

    status = json.loads(cli("status a --json")[1])
    assert (
        status.items()
        >= {"state": "finished", "steps": 2_048, "updates": 64, "episodes": 32, "exact": True}.items()
    )
    assert (status["recoveries"], status["env_errors"], status["checkpoints"]) == (0, 0, [2_048])
    assert status["weights_sha256"] == covey.load_policy("a").weights_sha256
    assert status["weights_sha256"] in cli("status a")[1]

    for checkpoint in ("last", "best", "2048"):
        result = json.loads(cli(f"eval a --episodes 3 --checkpoint {checkpoint} --json")[1])
        assert (result["episodes"], result["mean_length"]) == (3, 60)
        assert {"mean_return", "std_return"} <= result.keys()
    assert "over 2 episodes" in cli("eval a/policy.safetensors --episodes 2 --video a.gif")[1]
    assert Path("a.gif").read_bytes().startswith(b"GIF")

    assert cli("train --config a/config.toml --dir b")[0] == 0
    assert covey.status("b")["weights_sha256"] == status["weights_sha256"]
    assert cli("resume a --steps 3k --learning-rate 1e-4")[0] == 0
    assert "no: learning_rate was 0.001, and is now 0.0001" in cli("status a")[1]


def test_flags_win_over_the_file_and_your_algorithm_has_flags_too(cli):
    algorithm = f"{ROOT}/examples/reinforce.py:Reinforce"
    Path("c.toml").write_text(
        f'algorithm = "{algorithm}"\nenv = "CartPole-v1"\nseed = 1\ngamma = 0.5\nsteps = 1'
    )
    assert cli("train --config c.toml --seed 2 --baseline-weight 0.25 --inline --no-progress")[:2] == (0, "")
    (folder,) = Path("runs").iterdir()
    config = tomllib.loads((folder / "config.toml").read_text())
    assert (config["seed"], config["gamma"], config["baseline_weight"], config["lag"]) == (2, 0.5, 0.25, 0)


def test_a_retried_job_starts_or_continues(cli):
    job = "train dqn CartPole-v1 --steps 300 --warmup-steps 100 --inline --dir a --resume"
    assert [cli(job)[0], cli(job)[0], cli("train --dir a --resume --steps 600")[0]] == [0, 0, 0]
    assert covey.status("a")["steps"] >= 600


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "Name an algorithm and an env"),
        ("train ppo", "Name an algorithm and an env"),
        ("train pop CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --gama 0.9", "Did you mean '--gamma'"),
        ("train --gama 0.9 ppo CartPole-v1", "Did you mean '--gamma'"),
        (
            "train ppo CartPole-v1 --gamma 1.5",
            "gamma = '1.5' will not do: it must be less than or equal to 1",
        ),
        ("train ppo CartPole-v1 --gamma nan", "must be a number"),
        ("train ppo CartPole-v1 --steps 1,000", "must be a number"),
        ("train ppo CartPole-v1 --steps 1.5", "steps = 1.5 will not do"),
        ("train ppo CartPole-v1 --steps -5", "greater than or equal to 1"),
        ("train ppo CartPole-v1 --steps", "expected one argument"),
        ("train ppo CartPole-v1 --device tpu", "'auto', 'cpu' or 'cuda'"),
        ("train ppo CartPole-v1 --shards 1", "shards has no effect with PPO"),
        ("train ppo CartPole-v1 --n-step 3", "a setting of DQN and SAC, not of PPO"),
        ("train ppo CartPole-v1 --inline --address auto", "address has no effect with inline"),
        ("train ppo CartPole-v1 --eval-every 0 --stop-at-return -1e2", "stop_at_return has no effect"),
        ("train ppo CartPole-v1 --env-arg size", "key=value"),
        ("train ppo CartPole-v1 --network nowhere.py:Net", "no file"),
        ("train ppo CartPole-v1 --resume", "resume needs dir"),
        ("train dqn CartPole-v1 --polyak-rate 0.1", "no effect with target_update = 'updates'"),
        ("train dqn CartPole-v1 --shards 9", "more than the number of envs, 8"),
        ("train dqn CartPole-v1 --batch-size 0", "batch_size"),
        ("train dqn CartPole-v1 --replay-capacity 0", "replay_capacity"),
        ("train dqn Pendulum-v1", "Use PPO"),
        (
            "train dqn ALE/Pong-v5 --no-preset --replay-capacity 1e9",
            "1,000,000,000 transitions of 7,226 bytes), and this machine has",
        ),
        ("train ppo CartPole-v1 --actors 1e6", "less than or equal to 1024"),
        ("train ppo CartPole-v1 --envs-per-actor 10k --rollout-steps 100k", "the limits are"),
        ("train ppo CartPole-v1 --hidden 16k 16k", "at most 100,000,000 weights"),
        ("train ppo CartPole-v1 --steps 1e999", "steps"),
        ("train --config nothing.toml", "Cannot read the config file"),
        ("resume", "Name a run"),
        ("resume nowhere", "is not a run"),
        ("status nowhere", "is not a run"),
        ("eval nowhere.safetensors", "no file"),
        ("check Nothing-v0", "no environment"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2_and_starts_nothing(cli, monkeypatch, line, message):
    monkeypatch.setattr("covey.cluster.run.connect", lambda run: pytest.fail("the workers were started"))
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(Path().iterdir())


def test_an_existing_directory_is_never_overwritten(cli):
    assert cli("train ppo CartPole-v1 --steps 1 --inline --dir a")[0] == 0
    Path("b").mkdir()
    Path("b/notes").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for folder, message in (("a", "covey resume a"), ("b", "other files"), ("b/notes", "Cannot create")):
        status, _, err = cli(f"train ppo CartPole-v1 --steps 1 --inline --dir {folder}")
        assert status == 2
        assert message in err
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_failed_run_has_status_1(cli):
    status, _, err = cli(
        "train ppo tests.envs:Faulty --env-arg 'fault=key error' --env-arg at=2 --inline --dir a"
    )
    assert status == 1
    assert 'raise KeyError("no such shelf")' in err
    assert "failed (KeyError" in cli("status a")[1]


@pytest.mark.parametrize(
    ("env", "expected", "lines"),
    [
        (
            WAREHOUSE,
            0,
            ["action mask yes", "seed reproduces yes", "resumes exactly yes", "dqn, ppo", "No faults"],
        ),
        ("Pendulum-v1", 0, ["algorithms ppo, sac (DQN needs Discrete actions)", "steps per second"]),
        ("tests.envs:Unseeded", 0, ["seed reproduces no", "super().reset(seed=seed)"]),
        (
            "tests.envs:OutOfBounds",
            0,
            ["observation gave 2.0, which is outside its space", "No episode ended"],
        ),
        ("tests.envs:Faulty --env-arg 'fault=empty mask'", 1, ["at step 100", "has no legal action"]),
        ("tests.envs:Faulty --env-arg fault=raise", 1, ["the simulator fell over"]),
    ],
)
def test_check(cli, env, expected, lines):
    status, out, _ = cli(f"check {env}")
    assert status == expected
    for line in lines:
        assert line in " ".join(out.split())


@pytest.mark.parametrize(
    ("line", "flag"),
    [("train", "--actors"), ("train dqn", "--n-step"), ("resume", "--from"), ("eval", "--video")],
)
def test_help_lists_the_flags(cli, capsys, line, flag):
    with pytest.raises(SystemExit, match="0"):
        cli(f"{line} --help")
    assert flag in capsys.readouterr().out


def test_the_top_help_imports_nothing_heavy():
    output = finish(launch("-X", "importtime", "-m", "covey", "--help"))
    assert "usage: covey" in output
    assert not [name for name in ("numpy", "pydantic", "torch", "ray", "gymnasium") if f" {name}\n" in output]


def test_a_video_without_pygame_names_the_extra(train, tmp_path, monkeypatch):
    policy = train("ppo", "CartPole-v1", steps=1).policy
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(covey.ConfigError, match="A video of CartPole-v1 needs covey's 'video' extra"):
        covey.evaluate(policy, episodes=1, video=tmp_path / "a.gif")


@pytest.mark.parametrize("command", ["resume a", "train --resume --dir a"])
def test_no_progress_holds_for_one_command_and_not_for_the_run(cli, command):
    quiet = "--inline --eval-every 0 --no-progress"
    assert cli(f"train ppo CartPole-v1 --steps 1 --anneal-steps 1e4 {quiet} --dir a") == (0, "", "")
    _, out, err = cli(f"{command} --steps 2k")
    assert "Finished after" in out and "progress" not in err
    assert cli(f"{command} --steps 4k --no-progress") == (0, "", "")
