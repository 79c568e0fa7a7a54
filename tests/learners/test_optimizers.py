import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import covey
from covey.extend import Spaces, TargetNetwork, Updater
from covey.learners.update.compiling import graphs

SPACES = Spaces(Box(-1, 1, (3,)), Discrete(3))
INPUTS = {"observation": torch.linspace(-1, 1, 24).reshape(8, 3)}


class Groups:
    """The policy, one of its heads with a critic, and a temperature, under one loss that reaches them all."""

    def __init__(self, compile=False, seed=0):
        torch.manual_seed(seed)
        settings = covey.PPO(learning_rate=0.01, weight_decay=0.1)
        self.updater = Updater(settings.policy(SPACES), settings, compile=compile)
        self.policy = self.updater.policy
        self.critic = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 64), self.policy.value_head)
        self.scale = nn.ParameterDict({"log": nn.Parameter(torch.zeros(()))})
        self.critics = self.updater.add_optimizer("critic", self.critic)
        self.temperature = self.updater.add_optimizer("alpha", self.scale, learning_rate=0.1, weight_decay=0)

    def loss(self, inputs):
        value = self.policy.value(inputs) + self.critic(inputs["observation"])[:, 0]
        loss = (value * self.scale["log"].exp() - 3).square().mean()
        return loss, {"losses/all": loss}

    def round(self):
        for optimizer in (self.critics, self.critics, self.updater, self.temperature):
            optimizer.step(self.loss, INPUTS)
        return self.updater.finish_round()

    def weights(self):
        parts = (self.policy.value_tower, self.critic, self.scale)
        return [nn.utils.parameters_to_vector(part.parameters()).detach().clone() for part in parts]


def test_a_step_moves_its_own_group_and_no_other_whatever_their_momentum():
    groups = Groups()
    groups.round()
    for index, optimizer in enumerate((groups.updater, groups.critics, groups.temperature)):
        before = groups.weights()
        optimizer.step(groups.loss, INPUTS)
        moved = [not torch.equal(*pair) for pair in zip(before, groups.weights(), strict=True)]
        assert moved == [other == index for other in range(3)]


def test_each_group_counts_its_own_steps_and_follows_the_schedule_at_its_own_rate():
    groups = Groups()
    groups.updater.rate /= 2
    tally = groups.round()
    assert abs(groups.scale["log"].item()) == pytest.approx(0.05, rel=1e-3)  # Adam's first step is its rate.
    assert (groups.critics.updates, groups.temperature.updates, groups.updater.updates) == (2, 1, 2)
    counts = {tag.removeprefix("losses/"): count for tag, (_, count) in tally.items()}
    assert counts == {"all": 4, "grad_norm": 1, "critic_grad_norm": 2, "alpha_grad_norm": 1}


def test_modules_outside_the_policy_are_saved_but_are_no_weights_of_it():
    groups, other = Groups(), Groups(seed=1)
    groups.round()
    assert groups.policy.get_weights().keys() == covey.PPO().policy(SPACES).get_weights().keys()
    other.policy.set_weights(groups.policy.get_weights())
    other.updater.set_state(groups.updater.get_state())
    assert other.round() == groups.round()
    np.testing.assert_equal(other.updater.get_state(), groups.updater.get_state())
    assert other.critic[0].num_batches_tracked == 8
    with pytest.raises(covey.CheckpointError, match="has the optimizers"):
        Updater(covey.PPO().policy(SPACES), covey.PPO()).set_state(groups.updater.get_state())


def test_traced_groups_agree_with_eager_ones(monkeypatch, caplog):
    monkeypatch.setattr(graphs, "compile_graph", lambda module, *_: module)
    eager, traced = Groups(), Groups(compile=True)
    for groups in (eager, traced) * 3:
        groups.updater.rate *= 0.5
        groups.round()
    assert "cannot be compiled" not in caplog.text
    torch.testing.assert_close(traced.weights(), eager.weights(), atol=1e-4, rtol=0)
    torch.testing.assert_close(traced.critic.state_dict(), eager.critic.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("add", "problem"),
    [
        (lambda groups: ("critic", nn.Linear(1, 1)), "a name of its own"),
        (lambda groups: ("policy", nn.Linear(1, 1)), "a name of its own"),
        (lambda groups: ("head", groups.policy.value_head), "'critic' and 'head' share a parameter"),
        (lambda groups: ("bare", nn.Parameter(torch.zeros(1))), "ParameterDict"),
        (lambda groups: ("empty", nn.ReLU()), "no trainable parameter"),
        (lambda groups: groups.round() and ("late", nn.Linear(1, 1)), "before any update"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(add, problem):
    groups = Groups()
    with pytest.raises(covey.ConfigError, match=problem):
        groups.updater.add_optimizer(*add(groups))


def test_a_target_network_lags_copies_and_is_restored():
    online = nn.BatchNorm1d(1)
    target = TargetNetwork(online)
    first = target.get_state()
    nn.init.constant_(online.weight, 5)
    online.running_mean.fill_(7)
    target.polyak(0.25)
    assert (target.network.weight.item(), target.network.running_mean.item()) == (2, 7)
    target.copy()
    assert target.network.weight.item() == 5
    target.set_state(first)
    assert (target.network.weight.item(), target.network.running_mean.item()) == (1, 0)
    assert not (target.network.training or target.network.weight.requires_grad)
