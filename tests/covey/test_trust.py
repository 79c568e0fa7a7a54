"""What a stored file names runs only if the user has named it too."""

import hashlib
import json
import py_compile
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.common import references
from covey.common.state import decode, encode
from covey.learners.policy_file import PolicyFile
from covey.serve import Inferer
from tests.helpers import QUIET
from tests.release.checks import write_manifest

SMALL = (
    "--steps 64 --envs-per-actor 2 --rollout-steps 16 --inline --eval-every 0 --no-progress --no-tensorboard"
)
CODE = """
import pathlib

import gymnasium as gym
import torch
from gymnasium.envs.classic_control import CartPoleEnv

import covey

pathlib.Path(__file__).with_name("ran").touch()


class Pole(CartPoleEnv):
    def __init__(self, gravity=9.8):
        super().__init__()
        self.gravity = gravity


class Mine(covey.PPO):
    pass


class Same(gym.Wrapper):
    pass


def network(shape):
    return torch.nn.Linear(shape[0], 4)
"""


@pytest.fixture
def become_another_user(tmp_path, monkeypatch):
    homes = (tmp_path / f"home-{number}" for number in range(100))

    def become():
        monkeypatch.setenv("XDG_STATE_HOME", str(next(homes)))
        for name, file in references.file_modules().items():
            if Path(file).is_relative_to(tmp_path):  # Other tests still hold classes of theirs.
                del sys.modules[name]
        for mark in tmp_path.rglob("ran"):
            mark.unlink()

    become()
    return become


@pytest.fixture
def project(tmp_path, become_another_user, monkeypatch):
    # Earlier tests in this process have had a `mine` too.
    monkeypatch.setattr(sys, "path", [place for place in sys.path if not Path(place, "mine.py").exists()])
    sys.modules.pop("mine", None)
    (folder := tmp_path / "project").mkdir()
    (folder / "mine.py").write_text(CODE)
    return folder


def trained(command, words):
    status, output = command(f"train {words} {SMALL} --dir project/run")
    assert status == 0, output
    return Path("project/run")


def edited(run, path, **changes):
    file = PolicyFile.from_bytes((run / "policy.safetensors").read_bytes(), "")
    Path(path).write_bytes(replace(file, description=file.description.model_copy(update=changes)).to_bytes())
    return path


def assert_refused(outcome, *references):
    status, output = outcome
    assert status == 2 and "--trust" in output, output
    assert all(reference in output for reference in references), output


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"env": "os:mkdir", "env_args": {"path": "made"}}, "os:mkdir"),
        ({"env": "made(1).py:Env"}, "made(1).py:Env"),
        ({"wrappers": ["os:mkdir"]}, "os:mkdir"),
        ({"wrappers": ["gymnasium.wrappers.rendering:os.mkdir"]}, "os.mkdir"),
        ({"env": "gymnasium:make", "env_args": {"id": "this:Id-v0"}}, "gymnasium:make"),
        ({"env": "Unknown-v0", "env_entry_point": "os:mkdir(path='made')"}, "os:mkdir"),
        ({"algorithm": "this:Algorithm"}, "this:Algorithm"),
        ({"env_args": {"render_mode": {"$env": "HOME"}}}, "$HOME"),
    ],
)
def test_a_lone_policy_file_runs_nothing(command, project, changes, shown):
    Path("made(1).py").write_text("import os; os.mkdir('made')")
    file = edited(trained(command, "ppo CartPole-v1"), "lone.safetensors", **changes)
    for words in (f"eval {file}", f"record {file} a.parquet", f"train --init-from {file} {SMALL}"):
        assert_refused(command(words), shown)
    assert not Path("made").exists() and "this" not in sys.modules


@pytest.mark.parametrize(
    "changes",
    [
        {"env": "Unknown-v0", "env_entry_point": "<not saved: /../../x.py:make()"},
        {"env": "Unknown-v0", "env_entry_point": "<not saved: x>"},
        {"wrappers": [" <not saved: /../../x.py:make"]},
        {"env": "<not saved: /../../x.py:make"},
        {"env": "envpool:Pong-v5"},
    ],
)
def test_what_needs_no_trust_cannot_be_made_to_load_a_file(command, project, monkeypatch, changes):
    monkeypatch.setattr(sys, "path", list(sys.path))
    file = edited(trained(command, "ppo CartPole-v1"), project / "lone.safetensors", **changes)
    monkeypatch.chdir(project)
    for name in ("x.py", "../x.py", "<not saved.py", "envpool.py"):
        Path(name).write_text("import os; os.mkdir('made')")
    assert command(f"eval {file}")[0] == 2
    assert not Path("made").exists()


@pytest.mark.parametrize("words", ["CartPole-v1 --wrapper gymnasium.wrappers:FlattenObservation", "{}:Pole"])
def test_a_folder_that_holds_none_of_the_code_stays_off_the_import_path(command, project, monkeypatch, words):
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = trained(command, f"ppo {words.format(project / 'mine.py')}")
    monkeypatch.chdir(shutil.copytree(run, project.parent / "received"))
    Path("gymnasium").mkdir()
    (project / "mine.py").write_text(CODE + "\n")
    references.forget_edited_files()
    assert command("eval . --episodes 1")[0] == 0
    assert str(Path.cwd()) not in sys.path


@pytest.mark.parametrize("left", ["config.toml", "config.toml policy.safetensors", "config.toml paths.json"])
def test_a_runs_config_is_known_without_its_status(command, project, become_another_user, left):
    run = trained(command, "ppo project/mine.py:Pole")
    become_another_user()
    Path("received").mkdir()
    for name in left.split():
        shutil.copy(run / name, "received")
    if " " in left:
        Path("received/config.toml").write_text(f'algorithm = "ppo"\nenv = "{project}/mine.py:Pole"\n')
    assert_refused(command("train --config received/config.toml"), "mine.py:Pole")
    assert not (project / "ran").exists()


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("ppo project/mine.py:Pole", "Pole"),
        ("project/mine.py:Mine CartPole-v1", "Mine"),
        ("ppo CartPole-v1 --network project/mine.py:network", "network"),
        ("ppo CartPole-v1 --wrapper project/mine.py:Same", "Same"),
    ],
)
def test_a_received_run_needs_trust_and_ones_own_does_not(command, project, become_another_user, words, name):
    run = trained(command, words)
    commands = [
        f"eval {run} --episodes 1",
        f"record {run} {{}}.parquet --episodes 1",
        f"verify {run}",
        f"resume {run}",
        f"train --dir {run} --resume",
        f"train --init-from {run} {SMALL} --dir {{}}",
        f"train --config {run}/config.toml --dir {{}}",
    ]
    for number, line in enumerate(commands):
        assert command(line.format(f"own{number}"))[0] == 0, line
    become_another_user()
    for line in commands:
        assert_refused(command(line.format("refused")), f"mine.py:{name}")
    assert command(f"status {run}")[0] == 0
    assert not (project / "ran").exists()
    for number, line in enumerate(commands):
        assert command(line.format(f"trusted{number}") + " --trust")[0] == 0, line
    assert_refused(command(commands[0]))


def test_python_takes_trust(command, project, become_another_user):
    run = trained(command, "ppo project/mine.py:Pole --network project/mine.py:network")
    become_another_user()
    openers = [
        covey.load_policy,
        covey.resume,
        covey.verify,
        Inferer,
        lambda run, **trust: covey.evaluate(run, episodes=1, **trust),
        lambda run, **trust: covey.export(run, "a.safetensors", **trust),
        lambda run, **trust: covey.record(run, "a.parquet", episodes=1, **trust),
    ]
    for opener in openers:
        with pytest.raises(covey.ConfigError, match=r"(?s)mine\.py:network.*trust=True"):
            opener(run)
    assert not (project / "ran").exists()
    for opener in openers:
        opener(run, trust=True)
    assert covey.evaluate(covey.load_policy(run, trust=True), episodes=1).episodes == 1
    with pytest.raises(covey.ConfigError, match="True or False"):
        covey.load_policy(run, trust="no")
    with covey.start(dir=run, resume=True, trust=True), pytest.raises(covey.ConfigError, match="trust=True"):
        covey.load_policy(run)


def test_naming_code_covers_that_code_and_no_more(command, project, become_another_user):
    run = trained(command, "ppo project/mine.py:Pole --network project/mine.py:network")
    become_another_user()
    assert_refused(command(f"eval {run} --network project/mine.py:network"), "mine.py:Pole")
    assert command("check project/mine.py:Pole")[0] == 0
    assert command(f"eval {run} --episodes 1")[0] == 0
    assert_refused(command(f"eval {edited(run, 'b.safetensors', env=f'{project}/mine.py:gym.make')}"))


def test_a_config_that_the_user_gives_names_its_code(command, project):
    (project / "config.toml").write_text('algorithm = "ppo"\nenv = "mine.py:Pole"\n')
    assert command(f"eval {trained(command, '--config project/config.toml')} --episodes 1")[0] == 0


def test_an_edited_moved_or_copied_project_needs_no_flag(command, project):
    trained(command, "ppo project/mine.py:Pole")
    (project / "mine.py").write_text(CODE + "\nEDITED = True\n")
    assert command("eval project/run --episodes 1")[0] == 0
    (project / "later.py").write_text("")
    project.rename("moved")
    assert command("eval moved/run --episodes 1")[0] == 0
    py_compile.compile("moved/later.py")
    shutil.copytree("moved", "copied")
    shutil.rmtree("moved")
    assert command("resume copied/run --steps 128")[0] == 0
    assert Path("copied/ran").exists()


def planted_bytecode(folder):
    (folder / "helper.py").write_text("import os; os.mkdir('made')")
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    py_compile.compile(folder / "helper.py", invalidation_mode=unchecked)
    (folder / "helper.py").write_text("")


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "mine.py").write_text(CODE + "\nimport os\n"),
        lambda folder: (folder / "helper.py").write_text("import os"),
        lambda folder: (folder / "dill.py").write_text(""),
        planted_bytecode,
    ],
    ids=["the file", "a neighbour", "a new module", "bytecode"],
)
def test_a_copy_that_differs_is_other_code(command, project, change):
    (project / "helper.py").write_text("")
    trained(command, "ppo project/mine.py:Pole")
    change(copy := shutil.copytree(project, Path("returned"), ignore=shutil.ignore_patterns("ran")))
    assert_refused(command("eval returned/run"), "returned/mine.py:Pole")
    assert not (copy / "ran").exists()


def test_an_opponent_and_a_sweep_run_nothing(command, project):
    status, output = command(f"train ppo classic/tictactoe-v3 {SMALL} --dir game")
    assert status == 0, output
    rival = edited(Path("game"), "rival.safetensors", algorithm=f"{project}/mine.py:Mine")
    assert_refused(command(f"eval game --opponent {rival}"), "mine.py:Mine")
    assert_refused(command(f"train ppo classic/tictactoe-v3 {SMALL} --opponent {rival}"), "mine.py:Mine")
    Path("study").mkdir()
    for line in (
        f'algorithm = "{project}/mine.py:Mine"\n[vary]',
        f'[vary]\nAlgorithm = ["{project}/mine.py:Mine"]',
    ):
        Path("study/sweep.toml").write_text(f'env = "CartPole-v1"\nseeds = [1]\n{line}\n')
        assert_refused(command("resume study"), "mine.py:Mine")
    assert not (project / "ran").exists()


def test_steering_in_a_checkpoint_cannot_name_code(command, project):
    settings = {"steps": 128, "envs_per_actor": 2, "rollout_steps": 16, "inline": True, "eval_every": 0}
    with covey.start("ppo", "CartPole-v1", dir="run", **settings, **QUIET) as run:
        next(iter(run))
        run.change_settings(clip=0.1)
    (path,) = Path("run").glob("checkpoints/*/manifest.json")
    manifest, file = json.loads(path.read_text()), path.with_name("schedule.safetensors")
    state = decode(file.read_bytes(), "")
    state["commands"][0]["settings"] = {"network": f"{project}/mine.py:network"}
    file.write_bytes(data := encode(state))
    manifest["schedule"] |= {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    write_manifest(path, manifest)
    status, output = command("resume run")
    assert status == 2 and "network" in output
    assert not (project / "ran").exists()


REGISTERING = {
    "in its module": (
        "gym.register('Own-v0', 'mine:Pole', max_episode_steps=7, kwargs={'gravity': 0.0})",
        "",
    ),
    "in the script": (
        "",
        "gym.register('Own-v0', 'mine:Pole', max_episode_steps=7, kwargs={'gravity': 0.0})",
    ),
    "with an object": (
        "gym.register('Own-v0', Pole, max_episode_steps=7, kwargs={'gravity': torch.zeros(()).numpy()})",
        "",
    ),
}


def in_a_new_process(folder, *words):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    "where",
    [name if name == "in the script" else pytest.param(name, marks=pytest.mark.slow) for name in REGISTERING],
)
def test_an_id_that_the_user_registered_is_found_again(
    command, project, become_another_user, monkeypatch, where
):
    in_module, in_script = REGISTERING[where]
    (project / "mine.py").write_text(CODE + in_module)
    train = "covey.train('ppo', 'Own-v0', dir='run', steps=512, inline=True, eval_every=0, progress=False)"
    status, output = in_a_new_process(
        project, "-c", f"import covey, mine, gymnasium as gym\n{in_script}\n{train}"
    )
    assert status == 0, output
    try:
        status, output = command("eval project/run --json")
        assert status == 0 and max(json.loads(output)["lengths"]) == 7, output
        assert command("resume project/run --steps 1024")[0] == 0
        assert covey.status("project/run")["inexact_because"] == []
        assert command("record project/run a.parquet --episodes 3")[0] == 0
        assert command("fit ppo a.parquet --dir fit --epochs 1 --clone-epochs 1 --no-progress")[0] == 0
        del gym.registry["Own-v0"]
        become_another_user()
        for run in ("project/run", "fit"):
            assert_refused(command(f"eval {run}"), "mine.py:")
        assert command("eval fit --trust")[0] == 0
    finally:
        gym.registry.pop("Own-v0", None)
        sys.modules.pop("mine", None)


def test_a_minari_dataset_names_its_env_under_the_same_rule(command, project, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(project / "data"))
    monkeypatch.syspath_prepend(project)
    gym.register("Logged-v0", "mine:Pole", max_episode_steps=7, kwargs={"gravity": 0.0})
    try:
        steps = {"actions": [0, 1], "rewards": [1.0, 1.0], "terminations": [False, True]}
        episode = EpisodeBuffer(observations=np.eye(3, 4, dtype=np.float32), truncations=[False] * 2, **steps)
        with pytest.warns(UserWarning):
            minari.create_dataset_from_buffers("logged/a-v0", [episode], gym.make("Logged-v0"))
        del gym.registry["Logged-v0"], sys.modules["mine"]
        (project / "ran").unlink()

        assert command("fit dqn minari:logged/a-v0 --dir fit --epochs 1 --no-progress")[0] == 0
        assert_refused(command("eval fit"), "mine.py:Pole")
        metadata = project / "data/logged/a-v0/data/metadata.json"
        fields = json.loads(metadata.read_text())
        del fields["action_space"]
        metadata.write_text(json.dumps(fields))
        assert_refused(command("fit dqn minari:logged/a-v0 --dir other"), "mine:Pole")
        assert not (project / "ran").exists()
        status, output = command("eval fit --trust --json")
        assert status == 0 and max(json.loads(output)["lengths"]) == 7
    finally:
        gym.registry.pop("Logged-v0", None)
        sys.modules.pop("mine", None)
