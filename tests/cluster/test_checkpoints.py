import json
import os
import pickle
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import covey
from covey.cluster.rundir.manifest import File, committed
from covey.cluster.rundir.storage import LocalStorage, open_storage
from covey.common.state import read_tensors, write_tensors
from covey.migrations import CHECKPOINT_FORMAT, with_new_keys
from tests.helpers import FULL_DQN, FULL_PPO, QUIET, series, stopped_at

SETTINGS = {**FULL_DQN, "steps": 3_000, "checkpoint_every": 1_000, "inline": True, "eval_every": 0, **QUIET}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return stopped_at(1_500, dir=folder / "stopped", **SETTINGS).dir, covey.train(
        dir=folder / "whole", **SETTINGS
    )


@pytest.fixture
def run(original, tmp_path):
    return Path(shutil.copytree(original[0], tmp_path / "run"))


def newest(run):
    return run / committed(open_storage(run))[-1].folder


def edit_manifest(folder, edit):
    fields = json.loads((folder / "manifest.json").read_text())
    edit(fields)
    (folder / "manifest.json").write_text(json.dumps(fields))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def rewrite(folder, name, edit):
    """Change a file's content and give the manifest its new checksum, as a faulty writer would."""
    tensors, outline = read_tensors((folder / f"{name}.safetensors").read_bytes(), name)
    edit(tensors, outline)
    data = write_tensors(tensors, outline)
    storage = open_storage(folder.parent.parent)
    manifest = committed(storage)[-1].manifest(storage)
    storage.write(getattr(manifest, name).path, data)
    changed = manifest.model_copy(update={name: File.of(getattr(manifest, name).path, data)})
    (folder / "manifest.json").write_bytes(changed.to_bytes())


DAMAGE = {
    "actor-1.safetensors is missing": lambda folder: (folder / "actor-1.safetensors").unlink(),
    "learner.safetensors is cut short": lambda folder: os.truncate(folder / "learner.safetensors", 100),
    "policy.safetensors is corrupted": lambda folder: flip_a_bit(folder / "policy.safetensors"),
    "-1-0.safetensors is corrupted": lambda folder: flip_a_bit(
        folder.parent.parent / f"replay/{folder.name}-1-0.safetensors"
    ),
    "manifest.json is missing": lambda folder: (folder / "manifest.json").unlink(),
    "manifest.json is cut short": lambda folder: os.truncate(folder / "manifest.json", 100),
    "lacks the field 'episodes'": lambda folder: edit_manifest(folder, lambda fields: fields.pop("episodes")),
    "the field 'steps' is '12'": lambda folder: edit_manifest(
        folder, lambda fields: fields.update(steps="12")
    ),
    "'checksum' does not fit": lambda folder: edit_manifest(folder, lambda fields: fields.update(steps=12)),
    "lacks the tensor 'optimizer/mean'": lambda folder: rewrite(
        folder, "learner", lambda tensors, _: tensors.pop("optimizer/mean")
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_and_the_checkpoint_before_is_used(original, run, capsys, message):
    DAMAGE[message](newest(run))
    result = covey.resume(run)
    assert message in capsys.readouterr().err
    assert (result.weights_sha256, result.exact) == (original[1].weights_sha256, True)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("policy", lambda tensors, _: tensors.pop("head.bias"), "lacks the tensor 'head.bias'"),
        (
            "learner",
            lambda _, outline: outline["optimizer"].pop("updates"),
            "lacks the field 'optimizer/updates'",
        ),
        (
            "learner",
            lambda _, outline: outline["optimizer"].update(updates="9"),
            "'optimizer/updates' is a str",
        ),
        ("schedule", lambda _, outline: outline.pop("priorities"), "lacks the field 'priorities'"),
    ],
)
def test_a_sound_file_with_the_wrong_content_is_refused_before_any_training(run, name, edit, message):
    rewrite(newest(run), name, edit)
    before = covey.status(run)
    with pytest.raises(covey.CheckpointError, match=message):
        covey.resume(run)
    assert covey.status(run) == before


def test_with_no_sound_checkpoint_nothing_is_overwritten(run):
    for piece in (run / "replay").iterdir():
        piece.unlink()
    before = covey.status(run)
    with pytest.raises(
        covey.CheckpointError, match=r"no sound checkpoint.*is missing.*--no-checkpoint-replay"
    ):
        covey.resume(run)
    assert covey.status(run) == before
    assert covey.resume(run, checkpoint_replay=False).state == "finished"


def test_a_newer_format_is_refused_and_not_passed_over(run):
    edit_manifest(newest(run), lambda fields: fields.update(format=4))
    with pytest.raises(covey.CheckpointError, match=r"has format 4.*Upgrade covey"):
        covey.resume(run)


def test_nothing_is_ever_unpickled(run, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("something was unpickled"))
    assert covey.resume(run, steps=2_000).exact
    assert {path.suffix for path in run.rglob("*.*")} == {".safetensors", ".json", ".jsonl", ".toml", ".log"}


def test_a_damaged_policy_file_is_named(run):
    os.truncate(run / "policy.safetensors", 50)
    with pytest.raises(covey.CheckpointError, match=r"policy.safetensors is cut short"):
        covey.load_policy(run)
    assert covey.status(run)["weights_sha256"] is None


def test_the_last_two_and_the_best_by_return_stay_and_the_rest_is_really_gone(train):
    settings = {**FULL_DQN, "learning_rate": 2e-3, "epsilon_hold": 1, "loss": "huber"}
    result = train(
        **settings, steps=8_000, checkpoint_every=1_000, eval_every=1_000, eval_episodes=3, eval_lag=12
    )
    scores = dict(series(result.dir, "eval/episodic_return"))
    best, last_two = max(scores, key=scores.get), sorted(scores)[-2:]
    assert best not in last_two, "choose another seed: this one cannot tell the two rules apart"
    assert list(scores.values()).count(scores[best]) == 1, "choose another seed: this one has a tie"
    assert covey.status(result.dir)["checkpoints"] == [best, *last_two]
    assert (
        covey.load_policy(result.dir, "best").weights_sha256
        == covey.load_policy(result.dir, best).weights_sha256
    )

    storage = open_storage(result.dir)
    needed = {
        file.path for place in committed(storage) for file in place.manifest(storage).files(replay=True)
    }
    on_disk = {
        name for name in storage.names("checkpoints") + storage.names("replay") if "manifest" not in name
    }
    assert on_disk == needed
    assert covey.resume(result.dir, from_step=best).weights_sha256 == result.weights_sha256


def test_the_metric_the_direction_and_the_count_are_settings(train):
    rule = {"keep_last": 1, "keep_metric": "charts/learning_rate", "keep_best": "max", "log_every": 1}
    result = train(**FULL_PPO, steps=2_000, checkpoint_every=500, **rule)
    first, last = covey.status(result.dir)["checkpoints"]
    assert (first // 500, last) == (1, result.steps)
    result = train(**FULL_PPO, steps=2_000, checkpoint_every=500, **rule | {"keep_best": "min"})
    assert covey.status(result.dir)["checkpoints"] == [result.steps]


def test_the_retention_rule_can_be_replaced(train):
    def odd_ones(checkpoints):
        return [checkpoint for checkpoint in checkpoints if checkpoint.steps // 500 % 2]

    result = train(**FULL_PPO, steps=2_000, checkpoint_every=500, retention=odd_ones)
    assert [steps // 500 for steps in covey.status(result.dir)["checkpoints"]] == [1, 3, 4]


def test_two_writers_cannot_share_a_run(run):
    with covey.start(dir=run, resume=True):
        assert covey.status(run)["state"] == "running"
        with pytest.raises(covey.ConfigError, match="Another process is writing"):
            covey.resume(run)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    yield disk
    subprocess.run(["umount", disk], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(9 * 2**20))


def test_a_full_disk_is_retried_and_reported_and_training_goes_on(original, small_disk, capsys):
    with covey.start(
        dir=small_disk / "run", storage_timeout=0.6, **SETTINGS | {"checkpoint_every": 0}
    ) as run:
        rounds = iter(run)
        next(rounds)
        run.save()
    settings = {"dir": run.dir, "resume": True, "checkpoint_every": 1_000}
    with covey.start(**settings) as run:
        fill(small_disk)
        for report in run:
            if report.steps > 2_200 and (small_disk / "filler").exists():
                time.sleep(1)
                assert len(covey.status(run.dir)["checkpoints"]) == 1
                (small_disk / "filler").unlink()
    warnings = capsys.readouterr().err
    assert "No space left on device. Trying again" in warnings
    assert "A checkpoint could not be written" in warnings
    assert run.result.weights_sha256 == original[1].weights_sha256


def test_a_last_checkpoint_that_cannot_be_written_fails_the_run_and_spares_the_earlier(
    original, run, monkeypatch
):
    write = LocalStorage.write

    def refuse_actors(self, name, *rest, **options):
        if "actor-" in name:
            raise OSError("the store is away")
        write(self, name, *rest, **options)

    before = covey.status(run)["checkpoints"]
    with monkeypatch.context() as patch, pytest.raises(covey.TrainingError, match="the store is away"):
        patch.setattr(LocalStorage, "write", refuse_actors)
        covey.resume(run, storage_timeout=0.1)
    assert covey.status(run)["checkpoints"] == before
    assert covey.resume(run).weights_sha256 == original[1].weights_sha256


def test_a_resume_without_your_rule_spares_what_it_kept(fresh):
    folder = stopped_at(1_000, **fresh(**FULL_PPO, steps=3_000, checkpoint_every=300, retention=list)).dir
    kept = covey.status(folder)["checkpoints"]
    stopped_at(2_000, dir=folder, resume=True)
    covey.resume(folder)
    assert covey.status(folder)["checkpoints"][:-2] == kept
    assert len(kept) == 4


def test_a_damaged_checkpoint_does_not_count_among_the_last_two(run):
    sound, _ = covey.status(run)["checkpoints"]
    flip_a_bit(newest(run) / "learner.safetensors")
    result = stopped_at(1_800, dir=run, resume=True)
    assert covey.status(run)["checkpoints"] == [sound, result.steps]


def test_a_misspelt_metric_is_reported(train, capsys):
    train(**FULL_PPO, steps=300, keep_metric="losses/entropie")
    assert "Did you mean 'losses/entropy'" in capsys.readouterr().err


def test_nothing_is_written_once_the_lock_is_given_up(run):
    with covey.start(dir=run, resume=True) as finished:
        pass
    with pytest.raises(PermissionError, match="no longer holds"):
        finished._context.storage.write("late", b"")


@pytest.mark.parametrize("change", [{}, {"shards": 3}])
def test_a_resume_reads_each_file_of_the_replay_once(run, monkeypatch, change):
    read, names = LocalStorage.read, []
    monkeypatch.setattr(LocalStorage, "read", lambda self, name: names.append(name) or read(self, name))
    storage = open_storage(run)
    pieces = [file.path for file in committed(storage)[-1].manifest(storage).pieces]
    with covey.start(dir=run, resume=True, **change):
        assert sorted(name for name in names if name.startswith("replay/")) == sorted(pieces) != []


def test_a_chosen_checkpoint_with_a_damaged_replay_is_refused(run):
    flip_a_bit(run / f"replay/{newest(run).name}-1-0.safetensors")
    before = covey.status(run)
    with pytest.raises(covey.CheckpointError, match="is corrupted"):
        covey.resume(run, from_step=before["checkpoints"][-1])
    assert covey.status(run) == before


@pytest.mark.parametrize("at_steps", [1_700, 2_900])
def test_after_the_replays_files_are_deleted_the_next_checkpoint_is_whole(original, run, at_steps):
    with covey.start(dir=run, resume=True, steps=10_000) as live:
        for report in live:
            if report.steps >= at_steps and at_steps:
                live.save()
                shutil.rmtree(run / "replay")
                at_steps = 0
            if report.steps >= 2_900:
                break
    result = covey.resume(run, steps=3_000)
    assert (result.weights_sha256, result.exact) == (original[1].weights_sha256, True)


def test_a_key_that_is_new_in_the_learners_state_is_filled_in_only_for_an_older_format():
    saved, fresh = {"a": {"old": 1}, "b": 2}, {"a": {"old": 0, "new": 0}, "b": 0, "c": 0}
    assert with_new_keys(saved, fresh, 1) == {"a": {"old": 1, "new": 0}, "b": 2, "c": 0}
    assert with_new_keys(saved, fresh, CHECKPOINT_FORMAT) == saved
