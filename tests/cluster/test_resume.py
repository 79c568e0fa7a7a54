import shutil

import numpy as np
import pytest
from gymnasium import spaces

import covey
from covey.cluster.checkpoints.records import read_snapshot
from covey.cluster.checkpoints.replay import SavedReplay
from covey.cluster.rundir.manifest import File, committed
from covey.cluster.rundir.storage import open_storage
from tests.envs import Bandit, Counter, Faulty, GlobalDice, Unseeded, tiny_network
from tests.helpers import FULL, FULL_DQN, FULL_PPO, ROOT, WAREHOUSE, log_of, series, stopped_at

BOTH = pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
SLOW = pytest.mark.slow


def resumes_exactly(fresh, settings, stops):
    whole = covey.train(**fresh(**settings))
    parted = fresh(**settings)
    for steps in stops:
        assert stopped_at(steps, resume=True, **parted).state == "stopped"
    again = {key: settings[key] for key in ("env",) if not isinstance(settings[key], str)}
    result = covey.resume(parted["dir"], **again)
    for field in ("weights_sha256", "steps", "updates", "episodes"):
        assert getattr(result, field) == getattr(whole, field)
    assert (result.state, result.exact) == ("finished", True)
    return whole, result


@BOTH
@pytest.mark.parametrize("lag", [0, 1, 3])
def test_a_run_that_is_stopped_again_and_again_ends_with_the_same_bits(fresh, algorithm, lag):
    resumes_exactly(
        fresh, {**FULL[algorithm], "lag": lag, "steps": 3_000, "checkpoint_every": 700}, [1, 1_000, 2_200]
    )


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [
        ("dqn", {"native_envs": False, "prioritized": False, "target_update": "episodes", "target_every": 7}),
        ("dqn", {"env": WAREHOUSE, "replay_capacity": 100}),
        ("dqn", {"env": "MinAtar/Breakout-v1", "normalize_observations": False}),
        ("dqn", {"env": "LunarLander-v3"}),
        ("ppo", {"env": "Hopper-v5"}),
        ("ppo", {"env": GlobalDice}),
        ("ppo", {"network": tiny_network}),
        pytest.param("ppo", {"env": "LunarLander-v3"}, marks=SLOW),
        pytest.param("ppo", {"env": "MinAtar/Breakout-v1", "normalize_observations": False}, marks=SLOW),
        pytest.param(
            "dqn", {"env": "ALE/Pong-v5", "normalize_observations": False, "envs_per_actor": 1}, marks=SLOW
        ),
    ],
)
def test_so_do_runs_on_other_envs_and_networks(fresh, algorithm, more):
    resumes_exactly(fresh, {**FULL[algorithm], "steps": 1_200, **more}, [500])


def test_schedules_go_on_from_where_they_stood(fresh):
    settings = {
        **FULL_DQN,
        "steps": 2_000,
        "epsilon_steps": 2_000,
        "log_every": 1,
        "eval_every": 300,
        "eval_episodes": 2,
    }
    whole, resumed = resumes_exactly(fresh, settings, [1_000])
    for tag in (
        "charts/epsilon",
        "charts/learning_rate",
        "replay/importance_exponent",
        "charts/updates",
        "eval/episodic_return",
    ):
        assert len({value for _, value in series(whole.dir, tag)}) > 2
        assert series(resumed.dir, tag) == series(whole.dir, tag)


@BOTH
def test_a_larger_budget_makes_nothing_jump(train, algorithm):
    short = train(**FULL[algorithm], steps=1_000)
    long = train(**FULL[algorithm], steps=2_000, anneal_steps=1_000)
    extended = covey.resume(short.dir, steps=2_000)
    assert (extended.weights_sha256, extended.exact) == (long.weights_sha256, True)


def test_resuming_a_finished_run_changes_nothing(fresh):
    settings = fresh(**FULL_PPO, steps=500, resume=True)
    first, again = covey.train(**settings), covey.train(**settings)
    assert (again.state, again.steps, again.weights_sha256) == ("finished", first.steps, first.weights_sha256)
    with pytest.raises(covey.ConfigError, match="already at step"):
        covey.resume(first.dir, steps=100)


def test_a_run_killed_before_its_first_checkpoint_starts_over(train):
    result = train(**FULL_PPO, steps=500)
    storage = open_storage(result.dir)
    for name in ("checkpoints", "policy.safetensors", "status.json"):
        storage.delete(name)
    assert covey.status(result.dir)["state"] == "failed"
    assert covey.resume(result.dir).weights_sha256 == result.weights_sha256


def test_going_back_to_an_earlier_step_gives_the_later_ones_up(train):
    result = train(**FULL_DQN, steps=2_000, checkpoint_every=500, keep_last=9, log_every=1)
    steps = covey.status(result.dir)["checkpoints"]
    assert covey.resume(result.dir, from_step=steps[1]).weights_sha256 == result.weights_sha256
    covey.resume(result.dir, from_step=steps[0], steps=steps[1])
    assert covey.status(result.dir)["checkpoints"] == steps[:2]
    assert series(result.dir, "charts/updates")[-1][0] == steps[1]
    with pytest.raises(covey.ConfigError, match=f"no checkpoint at step 7. It has: {steps[0]}"):
        covey.resume(result.dir, from_step=7)


def saved_replay(folder):
    """Every item of the newest checkpoint with its observations and priority, whichever shard holds it."""
    storage = open_storage(folder)
    manifest = committed(storage)[-1].manifest(storage)
    snapshot = read_snapshot(storage, manifest, with_replay=True)
    replay = SavedReplay(storage, manifest.shards, snapshot.shards).with_priorities(snapshot.priorities, 0.6)
    spans = [span for piece in replay.pieces() for span in piece]
    frames = {
        (int(span["ring"]), span["start"] + row): frame.tobytes()
        for span in spans
        if span["ring"] != "items"
        for row, frame in enumerate(span["rows"]["observation"])
    }
    return sorted(
        (stream, frame, frames[stream, frame], frames[stream, next_frame], *rest)
        for span in spans
        if span["ring"] == "items"
        for stream, frame, next_frame, *rest in zip(
            *(span["rows"][name].tolist() for name in ("stream", "frame", "next_frame", "action", "reward")),
            span["masses"].tolist(),
            strict=True,
        )
    ), len(manifest.shards)


@pytest.mark.parametrize("steps", [1_000, 2_500])
def test_two_shards_become_three_with_the_same_items_and_priorities(fresh, steps):
    folder = stopped_at(steps, **fresh(**FULL_DQN, steps=6_000, checkpoint_every=600)).dir
    before, _ = saved_replay(folder)
    with covey.start(dir=folder, resume=True, shards=3):
        pass
    assert saved_replay(folder) == (before, 3)
    assert len(before) == 1_500 or steps < 1_500
    assert len({item[-1] for item in before}) > 100
    result = covey.resume(folder)
    assert (result.state, result.exact) == ("finished", False)
    assert covey.status(folder)["inexact_because"] == ["shards was 2, and is now 3"]


@pytest.mark.parametrize(
    "change",
    [
        {"actors": 1},
        {"actors": 3},
        {"envs_per_actor": 3},
        {"replay_capacity": 300},
        {"lag": 2},
        {"lag": 0},
        {"learning_rate": 0.02},
        {"native_envs": False},
    ],
)
def test_safe_changes_are_reported_and_the_changed_run_resumes_exactly(fresh, tmp_path, capsys, change):
    folder = stopped_at(1_000, **fresh(**FULL_DQN, steps=2_400, checkpoint_every=400)).dir
    straight = covey.resume(shutil.copytree(folder, tmp_path / "copy"), **change)
    assert f"{next(iter(change))} was" in capsys.readouterr().err
    stopped_at(1_500, dir=folder, resume=True, **change)
    assert (covey.resume(folder).weights_sha256, straight.exact) == (straight.weights_sha256, False)
    items, _ = saved_replay(folder)
    assert len(items) == change.get("replay_capacity", 1_500)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": [8]}, r"hidden was \[64, 64\], and is now \[8\]"),
        ({"algorithm": "dqn"}, "algorithm was 'ppo', and is now 'dqn'"),
        ({"seed": 2}, "seed was 1, and is now 2"),
        ({"env": "Acrobot-v1"}, r"(?s)observation_space was Box.*\(4,\).*and is now Box.*\(6,\)"),
        ({"network": tiny_network}, "hidden was|lacks the tensor"),
    ],
)
def test_changes_that_cannot_work_are_refused_and_lose_nothing(fresh, change, message):
    stopped = stopped_at(100, **fresh(**FULL_PPO, steps=500))
    with pytest.raises(covey.ConfigError, match=message):
        covey.resume(stopped.dir, **change)
    assert covey.status(stopped.dir)["state"] == "stopped"
    assert covey.resume(stopped.dir).exact


@pytest.mark.parametrize(("algorithm", "name"), [("ppo", "initial_std"), ("sac", "initial_temperature")])
def test_a_new_starting_value_is_said_to_have_no_effect(fresh, algorithm, name):
    settings = {"algorithm": algorithm, "env": "Pendulum-v1", "preset": "off", "hidden": [8], "steps": 64}
    settings |= {"envs_per_actor": 2, "rollout_steps": 8}
    settings |= {"warmup_steps": 16} if algorithm == "sac" else {}
    whole = covey.train(**fresh(**settings))
    result = covey.resume(stopped_at(32, **fresh(**settings)).dir, **{name: 0.25})
    assert f"{name} only says how a new run starts" in log_of(result)
    assert result.weights_sha256 == whole.weights_sha256


def test_a_replay_that_was_left_out_warms_up_again(fresh):
    stopped = stopped_at(1_000, **fresh(**FULL_DQN, steps=2_000, checkpoint_replay=False, log_every=1))
    assert not open_storage(stopped.dir).names("replay")
    result = covey.resume(stopped.dir)
    updates = [count for steps, count in series(result.dir, "charts/updates") if steps > stopped.steps]
    assert updates[0] == stopped.updates < updates[-1]
    assert not result.exact


def test_an_env_that_cannot_be_restored_makes_the_resume_inexact(fresh, capsys):
    folder = stopped_at(300, **fresh(**{**FULL_DQN, "env": Unseeded}, steps=600)).dir
    assert not covey.resume(folder).exact
    assert "not exact: Unseeded could not be restored" in capsys.readouterr().err


def test_a_run_without_references_asks_for_them(fresh):
    folder = stopped_at(1, **fresh(algorithm="ppo", env=lambda: Counter(), steps=2_000)).dir
    with pytest.raises(covey.ConfigError, match="env="):
        covey.resume(folder)
    assert covey.resume(folder, env=lambda: Counter()).exact

    arguments = {"observation_space": spaces.Box(0, 1)}
    folder = stopped_at(1, **fresh(algorithm="ppo", env=Bandit, env_args=arguments, steps=2_000)).dir
    with pytest.raises(covey.ConfigError, match="env_args="):
        covey.resume(folder)
    assert covey.resume(folder, env_args=arguments).exact


def test_a_bad_value_leaves_the_last_checkpoint_whole(fresh):
    settings = fresh(
        env_args={"fault": "nan reward"}, envs_per_actor=1, rollout_steps=40, checkpoint_every=40
    )
    with pytest.raises(covey.EnvError, match=r"Faulty, env 0 of actor 0, at step 100 .*reward"):
        covey.train("ppo", Faulty, **settings)
    status = covey.status(settings["dir"])
    assert (status["state"], status["checkpoints"]) == ("failed", [40, 80])
    assert covey.resume(settings["dir"], env_args={"fault": "none"}, steps=200).state == "finished"


def test_the_reinforce_example_resumes_exactly(fresh):
    settings = {"algorithm": f"{ROOT}/examples/reinforce.py:Reinforce", "env": "CartPole-v1", "steps": 6_000}
    _, result = resumes_exactly(fresh, settings, [3_000])
    assert np.isfinite(covey.load_policy(result.dir).value(np.zeros(4)))


@pytest.mark.parametrize("n_step", [1, 3])
def test_without_the_replay_no_item_refers_to_a_frame_that_is_gone(fresh, n_step):
    settings = {**FULL_DQN, "env": Counter, "env_args": {"length": 50, "offset": 100}, "n_step": n_step}
    folder = stopped_at(300, **fresh(**settings, steps=900, checkpoint_replay=False)).dir
    covey.resume(folder, checkpoint_replay=True)
    for _, _, seen, after, *_ in saved_replay(folder)[0]:
        seen, after = (np.frombuffer(frame, np.float32).item() for frame in (seen, after))
        assert 100 <= seen < after == min(seen + n_step, 150)


def test_going_back_holds_even_if_no_new_checkpoint_is_written(train):
    result = train(**FULL_PPO, steps=1_000, checkpoint_every=300, keep_last=9)
    first = covey.status(result.dir)["checkpoints"][0]
    with pytest.raises(KeyboardInterrupt), covey.start(dir=result.dir, resume=True, from_step=first):
        raise KeyboardInterrupt
    assert covey.status(result.dir)["checkpoints"] == [first]
    assert covey.resume(result.dir).weights_sha256 == result.weights_sha256


class Fussy(Counter):
    def __init__(self, goal=None, nothing=0, folder=None, pay=1.0):
        assert goal is None or (goal, nothing, folder.name) == ((0, 2), None, "maps")
        super().__init__(1, rewards=[pay])


def test_env_arguments_keep_their_types_and_stay_with_their_env(fresh):
    arguments = {"goal": (0, 2), "nothing": None, "folder": ROOT / "maps", "pay": 7}
    folder = stopped_at(1, **fresh(algorithm="ppo", env=Fussy, env_args=arguments, steps=2_000)).dir
    assert covey.resume(folder, env=Fussy, env_args={"pay": 7}).exact
    assert covey.evaluate(folder, Fussy).mean_return == 7


def test_a_resume_reads_each_state_file_once(fresh, monkeypatch):
    half, read, paths = stopped_at(400, **fresh(**FULL["dqn"], steps=500)), File.read, []
    monkeypatch.setattr(File, "read", lambda file, storage: paths.append(file.path) or read(file, storage))
    assert covey.resume(half.dir).exact
    states = [path for path in paths if not path.endswith(("policy.safetensors", "best.safetensors"))]
    assert len(states) == len(set(states)) >= 6
