"""A run learns up to the end of its budget, or is refused."""

import pytest

import covey
from tests.helpers import FULL_PPO, log_of, series, stopped_at

TO_ZERO = {**FULL_PPO, "anneal_rate_to": 0, "anneal_clip_to": 0, "log_every": 1, "native_envs": False}


def values(folder, tag, until):
    return [value for steps, value in series(folder, tag) if steps < until]


@pytest.mark.slow
def test_the_atari_preset_learns_on_when_it_gets_a_larger_budget_in_mid_run(fresh):
    small = {"envs_per_actor": 2, "rollout_steps": 8, "learner_threads": 1, "epochs": 1, "log_every": 1}
    folder = stopped_at(32, **fresh(algorithm="ppo", env="ALE/Pong-v5", steps=64, **small)).dir
    at_old_budget = stopped_at(80, dir=folder, resume=True, steps=160)
    assert covey.resume(folder).weights_sha256 != at_old_budget.weights_sha256
    assert dict(series(folder, "charts/learning_rate"))[128] == pytest.approx(2.5e-4 * 0.2, rel=0.6)


@pytest.mark.parametrize("stop", [256, 512])
@pytest.mark.parametrize("tag", ["charts/learning_rate", "charts/clip_range"])
def test_a_larger_budget_stretches_a_schedule_that_ends_at_0(fresh, stop, tag):
    one = {"anneal_clip_to": 1} if tag == "charts/learning_rate" else {"anneal_rate_to": 1}
    folder = stopped_at(stop, **fresh(**TO_ZERO | one, steps=512)).dir
    at_old_budget = stopped_at(640, dir=folder, resume=True, steps=1_280)
    result = covey.resume(folder)
    assert result.weights_sha256 != at_old_budget.weights_sha256
    later = [value for steps, value in series(folder, tag) if 512 < steps < 1_280]
    assert later == sorted(set(later), reverse=True) and len(later) == 5 and later[-1] > 0
    assert covey.status(folder)["inexact_because"] == ["anneal_steps was 512, and is now 1280"]
    assert "now run to the end of the budget" in log_of(result)


def test_so_it_does_if_the_loop_had_sent_the_rate_to_0(fresh):
    with covey.start(**fresh(**FULL_PPO, steps=512, log_every=1)) as run:
        next(iter(run))
        run.change_settings(anneal_rate_to=0)
    covey.resume(run.dir, steps=1_280)
    assert min(values(run.dir, "charts/learning_rate", until=1_280)) > 0


def test_a_horizon_that_would_leave_idle_steps_is_refused(train, tmp_path):
    with pytest.raises(covey.ConfigError, match="learning rate would be 0 from step 256 of 512 on"):
        train(**TO_ZERO, steps=512, anneal_steps=256, dir=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    with pytest.raises(covey.ConfigError, match="Leave anneal_steps out"):
        covey.resume(train(**TO_ZERO, steps=256).dir, steps=512, anneal_steps=384)


def test_a_new_rate_after_the_old_one_has_run_out_stays_constant(train):
    result = covey.resume(train(**TO_ZERO, steps=500).dir, steps=1_000, learning_rate=1e-4)
    assert result.summary["charts/learning_rate"].last.value == pytest.approx(1e-4)
    assert result.summary["charts/clip_range"].last.value == pytest.approx(0.2)
    assert not result.exact


def test_a_default_warm_up_leaves_half_of_a_small_budget_for_learning(train):
    small = {"algorithm": "dqn", "env": "CartPole-v1", "preset": "off", "steps": 800}
    result = train(**small)
    assert result.updates > 0
    assert result.weights_sha256 == train(**small, warmup_steps=400).weights_sha256
    asked = train(**small, warmup_steps=1_000)
    assert asked.updates == 0 and "nothing will be learned" in log_of(asked)
