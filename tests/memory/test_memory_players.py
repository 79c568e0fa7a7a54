"""Copies of a player, and a user's own policy with memory."""

import copy

import numpy as np
import pytest
import torch

import covey
from covey.actors.player import Player
from covey.extend import ActorCritic
from tests.helpers import recipe_of

SPACES = recipe_of("CartPole-v1").spaces


def test_a_copy_of_a_player_goes_on_from_the_same_memory():
    player = Player(covey.PPO(memory="gru").policy(SPACES))
    inputs = {name: np.ones_like(row) for name, row in SPACES.empty(1).items()}
    player.act(inputs)
    twin, value = copy.deepcopy(player), player.value(inputs)
    assert twin.value(inputs) == value
    twin.act(inputs)
    assert player.value(inputs) == value != twin.value(inputs)


class WithoutStep(ActorCritic):
    def initial_memory(self, rows):
        return torch.zeros(rows, 3)


class Shrinking(WithoutStep):
    def step(self, inputs, noise, memory):
        return *self.forward(inputs, noise), memory[:1]


class FromOnes(Shrinking):
    def initial_memory(self, rows):
        return torch.ones(rows, 3)


@pytest.mark.parametrize(
    ("kind", "message"),
    [(WithoutStep, "needs step"), (FromOnes, "must give zeros"), (Shrinking, r"like it, not \(1, 3\)")],
)
def test_a_policy_that_breaks_the_rules_of_memory_is_told(kind, message):
    inputs = {name: np.ones_like(rows) for name, rows in SPACES.empty(2).items()}
    with pytest.raises(covey.ConfigError, match=message):
        Player(kind(covey.PPO().architecture(SPACES))).act(inputs)
