"""A network that scores each action itself."""

import numpy as np
import pytest

import covey
from covey.common.errors import ConfigError
from examples.jobs import Jobs, Scorer
from tests.helpers import stopped_at

OWN = {"env": Jobs, "network": Scorer, "own_logits": True}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_it_learns_to_pick_the_shortest_job_in_any_order(algorithm, fresh):
    policy = covey.train(algorithm, steps=6_000, **OWN, **fresh()).policy
    assert covey.evaluate(policy, episodes=100).mean_return > 0.8
    jobs, info = Jobs().reset(seed=0)
    order, mask = np.random.default_rng(0).permutation(20), info["action_mask"]
    assert order[policy.act(jobs[order], mask[order])] == policy.act(jobs, mask)
    assert policy.value(jobs[order], mask[order]) == pytest.approx(policy.value(jobs, mask), abs=1e-4)


def test_it_resumes_exactly_and_is_exported(fresh, tmp_path):
    settings = {"algorithm": "ppo", "steps": 1_024, "envs_per_actor": 4, "epochs": 1, **OWN}
    straight, stopped = covey.train(**fresh(**settings)), stopped_at(512, **fresh(**settings))
    assert covey.resume(stopped.dir).weights_sha256 == straight.weights_sha256
    covey.export(straight.dir, tmp_path / "jobs.onnx")  # It compares the file with the policy.
    assert (tmp_path / "jobs.onnx").exists()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"network": None}, "without your own network"),
        ({"env": "Pendulum-v1"}, "for discrete actions"),
        ({"memory": "gru"}, "no cell can follow"),
        ({"algorithm": "dqn", "quantiles": 8}, "quantiles has no effect with own_logits"),
    ],
)
def test_what_it_cannot_work_with_is_refused(settings, complaint, fresh):
    with pytest.raises(ConfigError, match=complaint):
        covey.train(**fresh(**{"algorithm": "ppo", "steps": 1_024} | OWN | settings))


def test_a_network_of_another_width_is_refused(fresh):
    from torch import nn

    with pytest.raises(ConfigError, match=r"must give \[batch, 2\]"):
        covey.train("ppo", "CartPole-v1", network=lambda shape: nn.Linear(4, 3), own_logits=True, **fresh())
