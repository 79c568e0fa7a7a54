"""A run whose `init_from`, `prefill` or opponent has changed since it began."""

import shutil
from pathlib import Path

import pytest

import covey
from tests.cluster.test_set_aside import FULL_DQN, FULL_PPO, interrupted


@pytest.fixture
def source(train):
    return train(**FULL_PPO, steps=128).dir


def test_verify_reproduces_a_run_whose_source_has_trained_on_or_gone(train, source):
    result = train(**FULL_PPO, init_from=source, steps=256)
    covey.resume(source, steps=256)
    assert covey.verify(result.dir, from_step=0)
    assert not covey.verify(result.dir, from_step=0, init_from=source)
    shutil.rmtree(source)
    assert covey.verify(result.dir, from_step=0)


def test_for_a_run_that_did_not_keep_its_start_it_names_the_cause(train, source):
    result = train(**FULL_PPO, init_from=source, steps=256)
    Path(result.dir, "start.safetensors").unlink()
    assert covey.verify(result.dir, from_step=0)
    covey.resume(source, steps=256)
    assert f"{source} may have trained on" in str(covey.verify(result.dir, from_step=0))


def test_a_restart_and_a_rollback_before_the_first_checkpoint_begin_with_the_same_weights(
    train, fresh, source
):
    settings = {**FULL_PPO, "init_from": source, "steps": 512}
    whole, killed = train(**settings), interrupted(fresh(**settings), at=256)
    with covey.start(**fresh(**settings)) as run:
        for report in run:
            if report.steps == 256:
                covey.resume(source, steps=256)
                with pytest.raises(Exception, match="argument"):  # A change that raises is rolled back.
                    run.call_envs("get_wrapper_attr", 1, 2, 3)
    assert (run.result.weights_sha256, run.result.exact) == (whole.weights_sha256, True)
    assert covey.resume(killed).weights_sha256 == whole.weights_sha256


def test_a_restart_from_another_source_takes_that(train, fresh, source):
    killed = interrupted(fresh(**FULL_PPO, init_from=source, steps=512), at=256)
    other = train(**FULL_PPO, steps=256).dir
    whole = train(**FULL_PPO, init_from=other, steps=512)
    assert covey.resume(killed, init_from=other).weights_sha256 == whole.weights_sha256
    assert covey.verify(killed, from_step=0)


def test_verify_names_data_that_was_recorded_anew(train, source, tmp_path):
    covey.record(source, data := tmp_path / "data.parquet", episodes=20, seed=0)
    result = train(**FULL_DQN, prefill=data, steps=256)
    assert covey.verify(result.dir, from_step=0)
    data.unlink()
    covey.record(source, data, episodes=20, seed=1)
    assert covey.verify(result.dir, from_step=0).causes == (
        "the data of prefill has changed since the run began",
    )


def test_a_rollback_that_finds_other_data_is_not_called_exact(fresh, source, tmp_path):
    covey.record(source, data := tmp_path / "data.parquet", episodes=20, seed=0)
    with covey.start(**fresh(**FULL_DQN, prefill=data, steps=768)) as run:
        for report in run:
            if report.steps == 512:
                data.unlink()
                covey.record(source, data, episodes=20, seed=1)
                with pytest.raises(Exception, match="argument"):
                    run.call_envs("get_wrapper_attr", 1, 2, 3)
    assert (run.result.state, run.result.exact) == ("finished", False)


def test_verify_names_an_opponent_that_has_trained_on(train):
    game = {"algorithm": "ppo", "env": "pettingzoo.classic.tictactoe_v3:env", "preset": "off", "steps": 128}
    game |= {"envs_per_actor": 4, "rollout_steps": 16, "learning_rate": 0.03}
    opponent = train(**game).dir
    result = train(**game, opponent=opponent)
    covey.resume(opponent, steps=512)
    assert covey.verify(result.dir, from_step=0).causes == ("the opponent has changed (its weights)",)
