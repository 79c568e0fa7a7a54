import contextlib
import io
import json
import threading
import time
import urllib.request
from pathlib import Path
from unittest import mock

import pandas as pd
import psutil
import pyarrow.json
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import covey
from covey.cluster.observers import hub
from covey.cluster.rundir.journal import Journal
from covey.extend import Observer
from tests.envs import Counter, Faulty, GlobalDice
from tests.helpers import (
    FULL,
    FULL_PPO,
    WAREHOUSE,
    alive,
    finish,
    free_port,
    launch,
    own_environment,
    reports_of,
    series,
    stopped_at,
    wait_until,
)

COMMON_TAGS = {
    "charts/episodic_return", "charts/episodic_length", "charts/learning_rate", "charts/policy_lag",
    "charts/recoveries", "losses/grad_norm", "eval/episodic_return", "eval/episodic_length",
}  # fmt: skip
OWN_TAGS = {
    "dqn": {
        "losses/td_loss",
        "losses/q_values",
        "charts/epsilon",
        "replay/fill",
        "replay/samples_per_insert",
    },
    "ppo": {
        f"losses/{name}"
        for name in ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac", "explained_variance")
    },
}


def events_of(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0, "images": 0}).Reload()


@pytest.mark.parametrize(("algorithm", "other"), [("dqn", "ppo"), ("ppo", "dqn")])
def test_watching_changes_nothing_and_every_file_has_the_same_numbers(train, capsys, algorithm, other):
    settings = {**FULL[algorithm], "steps": 2_000}
    seen = []
    watching = {
        "tensorboard": True,
        "progress": True,
        "eval_every": 700,
        "eval_episodes": 2,
        "log_every": 100,
    }
    result = train(**settings, **watching, observers=[seen.append])
    unwatched = train(**settings, log_file="off", checkpoint_every=0)
    assert covey.load_policy(result.dir, "last").weights_sha256 == unwatched.weights_sha256

    events, table = events_of(result.dir), pd.read_json(Path(result.dir, "metrics.jsonl"), lines=True)
    tags = set(events.Tags()["scalars"])
    assert tags >= COMMON_TAGS | OWN_TAGS[algorithm]
    assert not tags & OWN_TAGS[other]
    assert len(table) == len(seen) == len(pyarrow.json.read_json(Path(result.dir, "metrics.jsonl")))
    for tag in tags:
        rows = table.dropna(subset=tag)
        assert [event.step for event in events.Scalars(tag)] == rows["step"].tolist()
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(
            rows[tag].tolist(), rel=1e-5, abs=1e-8
        )
    assert b"seed = 1" in events.Tensors("config")[0].tensor_proto.string_val[0]
    assert b"rollout_steps" in next(iter(events.PluginTagToContent("hparams").values()))

    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert f"Best policy: {result.dir}/best.safetensors" in printed
    assert result.summary["charts/learning_rate"].highest.steps == seen[0].steps


def test_what_was_not_measured_is_absent(train):
    first, *_, last = reports_of(train("dqn", lambda: Counter(100), steps=1_300, log_every=1).dir)
    assert not {"losses/td_loss", "charts/episodic_return", "eval/episodic_return"} & first.keys()
    assert last["replay/samples_per_insert"] == 16


def test_speeds_and_busy_shares_name_the_bottleneck(train, capsys):
    class Slow(Counter):
        def step(self, action):
            time.sleep(0.02)
            return super().step(action)

    result = train(
        "ppo", Slow, envs_per_actor=1, rollout_steps=10, epochs=1, steps=120, log_every=1, progress=True
    )
    assert 0 < result.summary["charts/SPS"].highest.value <= 50
    assert "bottleneck: actors" in capsys.readouterr().out


def test_going_back_leaves_one_rising_step_axis(train):
    result = train(
        **FULL_PPO,
        steps=2_000,
        checkpoint_every=500,
        keep_last=9,
        log_every=1,
        tensorboard=True,
        eval_every=500,
        eval_episodes=1,
    )
    before = {
        tag: [event.step for event in events_of(result.dir).Scalars(tag)]
        for tag in ("losses/entropy", "eval/episodic_return")
    }
    covey.resume(result.dir, from_step=covey.status(result.dir)["checkpoints"][1])
    for tag, steps in before.items():
        assert [event.step for event in events_of(result.dir).Scalars(tag)] == steps == sorted(set(steps))


def test_stop_at_return_ends_with_the_policy_that_passed_wherever_it_is_interrupted(fresh, train):
    settings = {
        **FULL_PPO,
        "steps": 50_000,
        "stop_at_return": 60,
        "eval_every": 500,
        "eval_episodes": 3,
        "eval_lag": 3,
    }
    result = train(**settings)
    steps, score = series(result.dir, "eval/episodic_return")[-1]
    assert score == result.best_return > 60
    assert (result.state, result.policy.steps) == ("finished", steps)
    assert steps < result.steps < 50_000
    assert result.weights_sha256 == covey.load_policy(result.dir, "best").weights_sha256
    resumed = covey.resume(stopped_at(steps, **fresh(**settings)).dir)
    assert (resumed.weights_sha256, resumed.steps) == (result.weights_sha256, result.steps)
    assert covey.resume(result.dir).steps == result.steps


def test_an_endless_env_cannot_hang_an_evaluation(train):
    result = train("ppo", lambda: Counter(10**9), steps=1, eval_every=1, eval_max_steps=50)
    assert result.summary["eval/episodic_length"].last.value == 50
    assert covey.evaluate(result.policy, lambda: Counter(10**9), episodes=40, max_steps=7).capped == 40


def test_a_failing_evaluation_costs_no_training(fresh, capsys):
    settings = fresh(envs_per_actor=1, rollout_steps=5, steps=10, eval_every=5, eval_lag=0)
    with pytest.raises(covey.TrainingError, match="policy of step 10 could not be evaluated"):
        covey.train("ppo", lambda: Faulty("raise", at=20), **settings)
    status = covey.status(settings["dir"])
    assert (status["state"], status["exact"], status["checkpoints"]) == ("failed", True, [10])
    assert "An evaluation failed" in capsys.readouterr().err


def test_an_episode_can_be_filmed(train, tmp_path):
    result = train(
        "ppo", WAREHOUSE, steps=1, eval_every=1, eval_episodes=1, eval_video=True, tensorboard=True
    )
    (event,) = events_of(result.dir).Images("eval/video")
    assert (
        Image.open(io.BytesIO(event.encoded_image_string)).size == (event.width, event.height) == (160, 160)
    )
    covey.evaluate(result.dir, episodes=1, video=tmp_path / "out.gif")
    with Image.open(tmp_path / "out.gif") as gif:
        assert gif.n_frames > 10


def test_your_own_metrics_in_three_scopes(train, capsys):
    metrics = [
        covey.Metric("delivered"),
        covey.Metric("mood", "episode", lambda step: "tired"),
        covey.Metric("handles", "action", lambda step: step.action == 0),
        covey.Metric("reward", "action", lambda step: step.reward),
        covey.Metric("gradient", "update", lambda update: update.outputs["losses/grad_norm"]),
        covey.Metric("broken", "action", lambda step: 1 / 0),
    ]
    result = train("ppo", WAREHOUSE, steps=1_000, eval_every=1_000, metrics=metrics, tensorboard=True)
    trained, evaluated = reports_of(result.dir)
    assert trained["train/handles"] == trained["train/reward"] > 0
    assert trained["train/gradient"] == pytest.approx(trained["losses/grad_norm"])
    assert 0 < 2 * trained["train/delivered"] <= trained["charts/episodic_return"]
    assert evaluated["eval/reward"] * 60 == pytest.approx(evaluated["eval/episodic_return"])
    assert trained["train/mood"] == evaluated["eval/mood"] == "tired"
    assert events_of(result.dir).Tensors("train/mood")[0].tensor_proto.string_val == [b"tired"]
    assert "'broken' raised" in capsys.readouterr().err


def test_an_episode_metric_sees_the_last_step_of_a_native_vector_env(train):
    metrics = [covey.Metric("out", "episode", lambda step: abs(step.observation[2]) > 0.2)]
    assert train("ppo", "CartPole-v1", steps=1, metrics=metrics).summary["train/out"].last.value == 1


def test_an_observer_hears_everything_in_order(train):
    heard = []

    class Listener(Observer):
        def on_start(self, run):
            heard.append(run.config["seed"])

        def on_rewind(self, steps):
            heard.append(("from", steps))

        def on_checkpoint(self, steps):
            heard.append(("saved", steps))

        def on_finish(self, result):
            heard.append(result.state)

    result = train(**FULL_PPO, steps=300, observers=[Listener()])
    assert heard == [1, ("from", 0), ("saved", result.steps), "finished"]


def test_a_stuck_or_raising_observer_neither_stalls_training_nor_loses_the_run(train, monkeypatch, capsys):
    monkeypatch.setattr(hub, "CLOSE_TIMEOUT", 0.5)
    released = threading.Event()

    def stuck(report):
        released.wait(600)

    def raising(report):
        raise RuntimeError("bad observer")

    result = train(**FULL_PPO, steps=1_000, log_every=1, observers=[stuck, raising])
    released.set()
    assert (result.state, result.weights_sha256) == (
        "finished",
        train(**FULL_PPO, steps=1_000).weights_sha256,
    )
    warnings = capsys.readouterr().err
    assert warnings.count("RuntimeError: bad observer") == 1
    assert "stuck had not caught up" in warnings


def test_a_callback_or_an_interrupter_stops_the_run_with_a_checkpoint(train):
    endless = {**FULL_PPO, "steps": 10**9, "compile": False, "log_every": 1}
    interrupter = covey.Interrupter()
    threading.Timer(0.5, interrupter.stop, ["lunch"]).start()
    for reason, how in (
        ("lunch", {"interrupter": interrupter}),
        ("enough", {"observers": [lambda report: "enough"]}),
    ):
        result = train(**endless, **how)
        status = covey.status(result.dir)
        assert (status["state"], status["reason"], status["checkpoints"]) == (
            "stopped",
            reason,
            [result.steps],
        )


def test_a_run_can_be_driven_round_by_round(fresh, train):
    with covey.start(**fresh(**FULL_PPO, steps=600, keep_last=9)) as run:
        hashes = {}
        for report in run:
            hashes[report.steps] = run.policy.weights_sha256
            assert "losses/entropy" in report.metrics or len(hashes) == 1
            run.save()
    assert len(set(hashes.values())) == len(hashes) > 3
    assert {steps: covey.load_policy(run.dir, steps).weights_sha256 for steps in hashes} == hashes
    assert run.result.weights_sha256 == train(**FULL_PPO, steps=600).weights_sha256


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_an_error_in_your_loop_still_leaves_a_checkpoint(fresh, error):
    with pytest.raises(error), covey.start(**fresh(**FULL_PPO)) as run:
        for _ in run:
            raise error
    assert (run.result.state, covey.status(run.dir)["checkpoints"]) == ("stopped", [run.result.steps])


def test_the_log_can_go_elsewhere_or_nowhere_and_is_never_fatal(train, tmp_path, capsys):
    for log_file in (str(tmp_path / "elsewhere.log"), "off", str(tmp_path / "no/such/folder.log")):
        result = train(**FULL_PPO, steps=1, log_file=log_file)
        assert not Path(result.dir, "experiment.log").exists()
    assert "Saved the checkpoint" in (tmp_path / "elsewhere.log").read_text()
    assert capsys.readouterr().err.count("Warning: Cannot write the log") == 1


def test_an_observer_that_evaluates_does_not_disturb_an_inline_run(fresh, train):
    settings = fresh(**{**FULL_PPO, "env": GlobalDice}, steps=2_000, checkpoint_every=100)

    class Judge(Observer):
        def on_checkpoint(self, steps):
            covey.evaluate(settings["dir"])

    watched = covey.train(**settings, observers=[Judge()])
    assert watched.weights_sha256 == train(**{**FULL_PPO, "env": GlobalDice}, steps=2_000).weights_sha256


def test_an_outage_of_the_store_is_reported_once_and_loses_no_record(caplog):
    store = mock.Mock(**{"exists.return_value": False, "write.side_effect": OSError("it is down")})
    journal = Journal(store, "metrics.jsonl")
    for now in (True, False, True):  # The second comes too soon for an upload.
        journal.write(b"a")
        journal.flush(now)
    assert caplog.messages == ["Could not write metrics.jsonl, and will try again: it is down"]
    store.write = mock.Mock()
    journal.flush(now=True)
    store.write.assert_called_once_with("metrics.jsonl", b"aaa")


def test_wall_time_is_summed_over_resumes_and_outlives_a_lost_status(fresh):
    seen = []
    first = stopped_at(500, **fresh(**FULL_PPO, steps=1_000, log_every=1, observers=[seen.append]))
    before = [row["wall_time"] for row in reports_of(first.dir)]
    assert before == [report.wall_time for report in seen]
    assert 0 < before[-1] <= first.wall_time == covey.status(first.dir)["wall_time"]
    Path(first.dir, "status.json").unlink()
    covey.resume(first.dir)
    times, spent = [row["wall_time"] for row in reports_of(first.dir)], covey.status(first.dir)["wall_time"]
    assert times[: len(before)] == before and len(times) > len(before)
    assert times == sorted(times) and times[-1] <= spent
    assert covey.resume(first.dir).wall_time == spent  # There was nothing to do.


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_the_closing_summary_fits_80_by_24_and_ends_with_what_matters(fresh, capsys, monkeypatch, algorithm):
    monkeypatch.setenv("COLUMNS", "80")
    metrics = [covey.Metric(f"{n} " + "long " * 20, "action", lambda step: -1.234e-5) for n in range(9)]
    watching = {"progress": True, "tensorboard": True, "eval_every": 100, "eval_lag": 0, "eval_episodes": 1}
    result = stopped_at(600, **fresh(**FULL[algorithm], **watching, metrics=metrics))
    out, err = capsys.readouterr()
    lines = out[out.index("metric ") :].splitlines()
    assert sum(-(-len(line) // 80) for line in [*lines, err.splitlines()[-1]]) == 23
    *table, _, returns, spent, last, best, _ = lines
    assert max(map(len, table)) <= 80
    assert [row.split()[0] for row in table[-3:-1]] == ["charts/episodic_return", "eval/episodic_return"]
    assert table[-1].startswith(f"{len(result.summary) - len(table) + 3} more in metrics.jsonl")
    assert f"{result.summary['eval/episodic_return'].last.value:g} in evaluation" in returns
    assert spent.startswith("Time: ")
    assert (last, best) == (f"Policy: {result.policy_path}", f"Best policy: {result.best_policy_path}")


def test_tensorboards_default_loader_shows_no_point_that_was_given_up(train, tmp_path):
    result = train(
        **FULL["ppo"], steps=1_500, log_every=100, checkpoint_every=500, keep_last=5, tensorboard=True
    )
    first = covey.status(result.dir)["checkpoints"][0]
    with covey.start(dir=result.dir, resume=True, from_step=first):
        pass  # No later point comes that would push the old ones out.
    port = free_port()
    words = ["--logdir", result.dir, "--host", "127.0.0.1", "--port", port, "--load_fast", "true"]
    server = launch("-m", "tensorboard.main", *words, env=own_environment() | {"TMPDIR": str(tmp_path)})

    def shown():
        url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=.&tag=charts/updates"
        with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=10) as answer:
            return [step for _, step, _ in json.load(answer)]

    try:
        steps = wait_until(shown)
    finally:
        family = psutil.Process(server.pid).children()
        server.terminate()
        finish(server)
        wait_until(lambda: not alive(family))
    assert steps == [step for step, _ in series(result.dir, "charts/updates")] and steps[-1] <= first
