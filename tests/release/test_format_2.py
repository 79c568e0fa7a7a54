"""Files that covey 0.2.0 wrote still open, whole, and lead to what it computed from them."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import covey
from covey.cluster.planning.merging import given_settings
from covey.cluster.planning.training import plan
from covey.cluster.rundir.reading import read_run_config
from covey.cluster.rundir.storage import LocalStorage
from covey.common.state import decode
from tests.release import checks, measures
from tests.release.checks import TOLERANCE, assert_close, assert_exact_but_for_the_platform, manifest_of
from tests.release.measures import FITS, FORMAT_2, QUIET, SECRETS, later_weights, open_policy, open_run

COMPUTED = FORMAT_2 / "computed"
POLICIES, ENDINGS, SWEEP = (
    json.loads((COMPUTED / f"{name}.json").read_text()) for name in ("policies", "endings", "sweep")
)
RUNS = list(ENDINGS)
# The release took this env for one that resets in the next step.
MISREAD = "undeclared-same-step"
# It also summed n-step returns across exploring actions. Each of these has a twin with n_step = 1.
TRAINED_OTHERWISE = ("dqn", "r2d2", "sac", MISREAD)
COUNTERS = ("rounds", "steps", "updates", "episodes", "inserted", "sample_credit", "born", "passed")


@pytest.fixture(autouse=True)
def my_lab(monkeypatch):
    monkeypatch.syspath_prepend(FORMAT_2)


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(FORMAT_2 / name, tmp_path / name)


def leaves(value, path):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}/{key}")
    else:
        yield path, value


def stored_state(folder):
    """Each array and plain value of the newest checkpoint, by path. The files are read with no upgrade."""

    def read(file):
        return decode((folder / file["path"]).read_bytes(), file["path"])

    manifest = json.loads(max(folder.glob("checkpoints/*/manifest.json")).read_text())
    state = {name: manifest[name] for name in COUNTERS}
    for name in ("policy", "best"):
        state[name] = manifest[name] and safetensors.numpy.load_file(folder / manifest[name]["path"])
    state |= {name: read(manifest[name]) for name in ("learner", "schedule")}
    state["actors"] = [read(file) for file in manifest["actors"]]
    state["shards"] = [read(shard["file"]) for shard in manifest["shards"]]
    state["rows"] = [
        {
            f"{span['ring']}/{column}/{key}": row
            for piece in shard["pieces"]
            for span in read(piece["file"])["spans"]
            for column, rows in span["rows"].items()
            for key, row in enumerate(rows, span["start"])
        }
        for shard in manifest["shards"]
    ]
    # Packed envs differ between processes, as their string hashes do. Their fingerprints vouch for them.
    return {path: value for path, value in leaves(state, "") if "/snapshot" not in path}


def saved_again(folder):
    """Resumes a run and saves it at once."""
    with open_run(folder, inline=True):
        for piece in folder.glob("replay/*"):  # Or the new checkpoint would only list them.
            piece.unlink()
    assert manifest_of(FORMAT_2 / folder.name)[0].parent.name != max(folder.glob("checkpoints/*")).name
    return stored_state(folder)


def lost(before, after):
    return [path for path in before if path not in after or not np.array_equal(before[path], after[path])]


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_acts_as_it_did(name):
    expected, policy = POLICIES[name], open_policy(FORMAT_2 / name)
    assert (policy.weights_sha256, policy.steps) == (expected["weights_sha256"], expected["steps"])
    acts = measures.behaviour_with_memory if expected["has_memory"] else measures.behaviour
    for what, found in acts(FORMAT_2 / name, expected["observations"]).items():
        np.testing.assert_allclose(found, expected[what], **TOLERANCE, err_msg=f"the {what} differ")


@pytest.mark.parametrize("name", [name for name in POLICIES if name != MISREAD])
def test_a_policy_earns_what_it_did(name):
    np.testing.assert_allclose(measures.returns(FORMAT_2 / name), POLICIES[name]["returns"], **TOLERANCE)


@pytest.mark.parametrize("name", [name for name in POLICIES if (FORMAT_2 / name).is_dir()])
def test_a_run_shows_the_status_that_it_was_left_in(copy_of, name):
    checks.assert_status_as_written(folder := copy_of(name))
    assert covey.status(folder)["weights_sha256"] == POLICIES[name]["weights_sha256"]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_restored_whole(copy_of, name):
    folder = copy_of(name)
    assert lost(stored_state(FORMAT_2 / name), saved_again(folder)) == []
    if name != MISREAD:
        assert_exact_but_for_the_platform(folder, FORMAT_2 / name)


@pytest.mark.parametrize(
    ("name", "part", "tensor"),
    [
        ("dqn", "learner", "optimizer/variance"),
        ("dqn", "learner", "algorithm/target/"),
        ("sac", "learner", "algorithm/"),
        ("self-play", "schedule", "pool/members/0/weights/"),
        ("steered", "schedule", "commands/3/"),
        ("evaluated", "schedule", "evaluating/1/weights/"),
    ],
)
def test_the_comparison_of_states_notices_one_scrambled_tensor(copy_of, name, part, tensor):
    folder, before = copy_of(name), stored_state(FORMAT_2 / name)
    tensors = safetensors.numpy.load_file(folder / manifest_of(folder)[1][part]["path"])
    chosen = min(key for key in tensors if key.startswith(tensor) and np.ptp(tensors[key]))
    checks.scramble(folder, part, chosen)
    assert lost(before, saved_again(folder)) == [f"/{part}/{chosen}"]


@pytest.mark.parametrize("name", ["awkward-env", "replayed-env", "self-saving-env", "dqn", "r2d2", "sac"])
def test_restored_envs_show_what_they_last_showed(copy_of, name):
    with open_run(copy_of(name)) as run:
        seen = run.call_envs("observe")
    np.testing.assert_array_equal(seen, stored_state(FORMAT_2 / name)["/actors/0/envs/inputs/observation"])


@pytest.mark.parametrize("name", [name for name in RUNS if name not in TRAINED_OTHERWISE])
def test_a_resumed_run_computes_what_the_release_did(copy_of, name):
    folder = copy_of(name)
    assert_close(later_weights(folder, inline=True), COMPUTED / f"{name}.safetensors")
    assert_exact_but_for_the_platform(folder, FORMAT_2 / name)


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_reaches_its_end(copy_of, name):
    before = covey.status(folder := copy_of(name))
    with open_run(folder, inline=True) as run:
        reports = list(run)
    result = run.result
    assert result.state == "finished" and before["steps"] < reports[0].steps < 160 <= result.steps
    assert result.updates > before["updates"] and result.weights_sha256 != before["weights_sha256"]
    if name not in TRAINED_OTHERWISE:
        assert {key: getattr(result, key) for key in ENDINGS[name]} == ENDINGS[name]


@pytest.mark.slow
def test_a_run_with_a_split_actor_goes_on_as_it_was(copy_of, shared_ray):
    folder, env = copy_of("split"), f"{FORMAT_2}/my_lab/__init__.py:Drift"
    assert_close(later_weights(folder, env=env), COMPUTED / "split.safetensors")


def test_the_steering_of_a_run_still_holds(copy_of):
    with open_run(copy_of("steered")) as run:
        assert [run.settings[name] for name in ("entropy_weight", "epochs")] == [0.5, 3]
        assert run.settings["learning_rate"] == 0.03
        assert (run.call_envs("wind"), run.call_envs("goal")) == ([0.1] * 2, [0.75] * 2)


def test_the_evaluations_that_were_under_way_are_read(copy_of):
    def evaluated_steps():
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [row["step"] for row in rows if "eval/episodic_return" in row]

    folder = copy_of("evaluated")
    assert evaluated_steps() == [16, 32, 48, 64]
    assert (
        open_policy(folder, "best").weights_sha256 == POLICIES["evaluated/best.safetensors"]["weights_sha256"]
    )
    with open_run(folder) as run:
        list(run)
    assert evaluated_steps() == list(range(16, 161, 16))


def test_a_sweep_is_compared_as_it_was():
    comparison = covey.compare(FORMAT_2 / "sweep").to_json()
    assert comparison["metric"] == SWEEP["metric"]
    for found, expected in zip(comparison["groups"], SWEEP["groups"], strict=True):
        for key in ("settings", "seeds", "finished", "steps", "left_out"):
            assert found[key] == expected[key], key
        for key in ("score", "scores", "interval"):
            assert found[key] == pytest.approx(expected[key]), key


@pytest.mark.slow
def test_a_sweep_takes_another_seed_and_leaves_its_trials_alone(copy_of, shared_ray):
    result = covey.sweep(dir=(folder := copy_of("sweep")), resume=True, seeds=[1, 2, 3], progress=False)
    assert result.state == "finished"
    # Two releases do not train alike, so their runs are not pooled.
    assert sorted(list(group.seeds) for group in result.comparison.groups) == [[1, 2], [1, 2], [3], [3]]
    for name in (name for name in POLICIES if name.startswith("sweep/")):
        assert covey.status(folder.parent / name)["weights_sha256"] == POLICIES[name]["weights_sha256"]


def test_a_recording_is_fitted_to_the_weights_that_the_release_found(tmp_path):
    data, stored = FORMAT_2 / "recording.parquet", FORMAT_2 / "fit-ppo"
    settings = FITS["ppo"] | {"observation_outliers": "clip"}
    result = covey.fit("ppo", data, dir=tmp_path / "fit", device="cpu", **settings, **QUIET)
    written = json.loads((stored / "status.json").read_text())
    assert (result.steps, result.episodes) == (written["steps"], written["episodes"])
    assert_close(safetensors.numpy.load_file(result.policy_path), stored / "policy.safetensors")


@pytest.mark.parametrize(
    "pattern",
    ["secrets/config.toml", "secrets/policy.safetensors", "secrets/*/*/manifest.json", "secrets.parquet"],
)
def test_the_fixtures_hold_the_secrets_that_reached_users_files(pattern):
    (file,) = FORMAT_2.glob(pattern)
    assert all(secret.encode() in file.read_bytes() for secret in SECRETS.values())


@pytest.mark.parametrize("name", ["dqn", "sac", "far-out", "ppo-memory", "r2d2"])
def test_a_stored_config_starts_a_run_with_the_settings_that_a_resume_has(copy_of, tmp_path, name):
    config = copy_of(name) / "config.toml"
    repeated = plan(given_settings(None, None, config)).algorithm
    assert repeated.values() == plan({}, read_run_config(LocalStorage(config.parent))).algorithm.values()
    unscaled = plan(given_settings(None, None, config, normalize_observations=False)).algorithm
    assert not unscaled.normalize_observations
