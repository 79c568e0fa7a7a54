"""Files that the release wrote still open, and lead to what the release computed from them."""

import json
import shutil
import tomllib

import numpy as np
import pytest
import safetensors.numpy

import covey
from covey.cli import main
from covey.learners.dqn.learner import QObjective
from covey.learners.losses.offline import conservative_loss
from covey.learners.sources.replay import ReplayLearner
from tests.release import checks, measures
from tests.release.checks import TOLERANCE, assert_close, manifest_of, write_manifest
from tests.release.measures import COMPUTED, FITS, FIXTURES, LOCKSTEP_RUNS, QUIET, later_weights

POLICIES = json.loads((COMPUTED / "policies.json").read_text())
# The release's values of the defaults that have changed. Only a new policy needs to be told them.
RELEASED = {"dqn": {"loss": "huber", "target_every": 100}, "ppo": {"layer_norm": False}}
# The release updated batch norm's statistics within PPO's epochs.
TRAINED_ALIKE = [name for name in LOCKSTEP_RUNS if name != "batch-norm"]
OWN_FIELDS = {"processes": 3, "memory_size": 4, "wrapper": "tanh", "track": 0.9}


@pytest.fixture(autouse=True)
def my_project(monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES)


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


def assert_exact_but_for_the_platform(folder, name):
    checks.assert_exact_but_for_the_platform(folder, FIXTURES / name)


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_acts_as_it_did(name):
    expected, policy = POLICIES[name], measures.open_policy(FIXTURES / name)
    assert (policy.weights_sha256, policy.steps) == (expected["weights_sha256"], expected["steps"])
    for what, found in measures.behaviour(FIXTURES / name, expected["observations"]).items():
        np.testing.assert_allclose(found, expected[what], **TOLERANCE, err_msg=f"the {what} differ")


@pytest.mark.parametrize("name", measures.LARGE_CNNS)
def test_a_cnn_keeps_its_parameters_and_their_meaning(name):
    expected, found = (
        json.loads((COMPUTED / "large-cnns.json").read_text())[name],
        measures.large_cnn(name, **RELEASED[name[:3]]),
    )
    assert found["parameters"] == expected["parameters"]
    np.testing.assert_allclose(found["values"], expected["values"], **TOLERANCE)


@pytest.mark.parametrize("name", [name for name in POLICIES if (FIXTURES / name).is_dir()])
def test_a_run_shows_the_status_that_it_was_left_in(copy_of, name):
    checks.assert_status_as_written(folder := copy_of(name))
    assert covey.status(folder)["weights_sha256"] == POLICIES[name]["weights_sha256"]


@pytest.mark.parametrize("name", [*TRAINED_ALIKE, pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_resumed_run_computes_what_the_release_did(copy_of, name):
    if name == "compiled" and not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    folder = copy_of(name)
    assert_close(later_weights(folder), COMPUTED / f"{name}.safetensors")
    assert_exact_but_for_the_platform(folder, name)


@pytest.mark.parametrize("moment", ["mean", "variance"])
@pytest.mark.parametrize("name", TRAINED_ALIKE)
def test_the_comparison_notices_scrambled_adam_moments(copy_of, name, moment):
    folder = copy_of(name)
    checks.scramble(folder, "learner", f"optimizer/{moment}")
    weights = later_weights(folder)
    with pytest.raises(AssertionError, match=r"round 1/\S+ differs"):
        assert_close(weights, COMPUTED / f"{name}.safetensors")


def test_only_another_platform_excuses_an_inexact_resume(copy_of):
    folder = copy_of("own-env")
    path, manifest = manifest_of(folder)
    write_manifest(path, manifest | {"platform": manifest["platform"] | {"processor": "abacus"}})
    assert_close(later_weights(folder), COMPUTED / "own-env.safetensors")
    assert not covey.status(folder)["exact"]
    assert_exact_but_for_the_platform(folder, "own-env")
    covey.resume(folder, gamma=0.5)
    with pytest.raises(AssertionError, match="gamma"):
        assert_exact_but_for_the_platform(folder, "own-env")


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_a_resumed_run_reaches_its_end(copy_of, name):
    folder, expected = copy_of(name), json.loads((FIXTURES / "expected.json").read_text())[name]
    policy = covey.load_policy(folder)
    assert policy.weights_sha256 == expected["weights_sha256"]
    assert policy.value([0.01, 0.1, -0.02, 0.3]) == pytest.approx(expected["value"], rel=1e-4)
    result = covey.resume(folder)
    assert (result.state, result.steps, result.updates) == (
        "finished",
        expected["steps"],
        expected["updates"],
    )
    assert_exact_but_for_the_platform(folder, name)


def test_the_fields_of_a_users_algorithm_win_over_run_settings(tmp_path):
    flags = [word for name, value in OWN_FIELDS.items() for word in (f"--{name}", str(value))]
    words = ["train", "my_project:Bandit", "CartPole-v1", "--steps", "100", "--inline", "--eval-every", "0"]
    assert main([*words, *flags, "--no-progress", "--no-tensorboard", "--dir", f"{tmp_path}/flags"]) == 0
    small = {"steps": 100, "inline": True, "eval_every": 0, **QUIET}
    covey.train("my_project:Bandit", "CartPole-v1", dir=tmp_path / "keywords", **small, **OWN_FIELDS)
    covey.train(config=FIXTURES / "own-algorithm/config.toml", dir=tmp_path / "file", steps=100)
    for source in ("flags", "keywords", "file"):
        with safetensors.safe_open(tmp_path / source / "policy.safetensors", "numpy") as policy:
            settings = json.loads(policy.metadata()["covey"])["settings"]
        assert {name: settings[name] for name in OWN_FIELDS} == OWN_FIELDS, source


def assert_goes_on(folder, **settings):
    before, budget = covey.status(folder), tomllib.loads((folder / "config.toml").read_text())["steps"]
    with covey.start(dir=folder, resume=True, **settings) as run:
        reports = list(run)
    result = run.result
    assert (result.state, result.exact) == ("finished", False)
    assert before["steps"] < reports[0].steps <= budget <= result.steps
    assert result.updates > before["updates"] and result.weights_sha256 != before["weights_sha256"]


def test_a_run_with_batch_norm_goes_on_in_todays_way_and_says_that_it_is_not_exact(copy_of):
    assert_goes_on(folder := copy_of("batch-norm"))
    assert any(reason.startswith("covey was '0.1.0'") for reason in covey.status(folder)["inexact_because"])


def test_an_async_run_goes_on_in_lockstep(copy_of):
    assert_goes_on(copy_of("async"), schedule="lockstep", inline=True)


@pytest.mark.slow
def test_an_async_run_goes_on_as_it_was(copy_of, shared_ray):
    assert_goes_on(copy_of("async"), env=f"{FIXTURES}/my_project/__init__.py:Walk")


class PenalizedObjective(QObjective):
    def _total(self, steps, *rest):
        loss, outputs = super()._total(steps, *rest)
        values = self._policy.action_values(steps.inputs)
        return loss + 0.5 * conservative_loss(values, steps.batch["action"]).mean(), outputs


class ReleasedDQN(covey.DQN):
    """As in the release's fits, n-step sums run on through any action, and the loss has CQL's penalty."""

    def learner(self, updater, generator):
        return ReplayLearner(self, updater, PenalizedObjective(self, updater))

    def adder(self, spaces, streams):
        return covey.extend.NStepAdder(streams, self.n_step, self.gamma)


@pytest.mark.parametrize("algorithm", FITS)
def test_a_recording_is_fitted_to_the_weights_that_the_release_found(tmp_path, algorithm):
    data, stored = FIXTURES / "recording.parquet", FIXTURES / f"fit-{algorithm}"
    settings = FITS[algorithm] | RELEASED[algorithm] | {"observation_outliers": "clip"}
    kind, own = (ReleasedDQN, {"conservatism": 0}) if algorithm == "dqn" else (covey.PPO, {})
    result = covey.fit(kind, data, dir=tmp_path / "fit", device="cpu", **settings, **own, **QUIET)
    written = json.loads((stored / "status.json").read_text())
    assert (result.steps, result.episodes) == (written["steps"], written["episodes"])
    assert_close(safetensors.numpy.load_file(result.policy_path), stored / "policy.safetensors")


@pytest.mark.parametrize("name", ["fit-dqn", "fit-ppo", "exported.safetensors"])
def test_a_new_run_starts_from_a_stored_policy(tmp_path, name):
    settings = {"init_from": FIXTURES / name, "dir": tmp_path / "run", "inline": True, "eval_every": 0}
    with covey.start(**settings, **QUIET) as run:
        assert run.policy.weights_sha256 == POLICIES[name]["weights_sha256"]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("exported.safetensors", b"covey.learners.ppo:PPO"),
        ("same-step/checkpoints/*/actor-0.safetensors", b"_CopiesItsLast"),
        ("compiled/checkpoints/*/learner.safetensors", b"PPOLearner._loss"),
    ],
)
def test_the_fixtures_hold_the_internal_names_that_reached_users_files(pattern, name):
    (file,) = FIXTURES.glob(pattern)
    assert name in file.read_bytes()
