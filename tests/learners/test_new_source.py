"""What the architecture page says of a new source of batches: the losses need no change."""

import pytest
import torch

import covey
from covey.learners.sources.transitions import TransitionBatch
from tests.gpu.test_on_a_gpu import RUNS


class Blinded(TransitionBatch):
    """Its rows bootstrap from features of zeros, if `is_blind`."""

    is_blind = False

    def next(self, tower):
        return super().next(tower) * (not self.is_blind)


class BlindedDQN(covey.DQN):
    def source(self):
        return Blinded


class BlindedSAC(covey.SAC):
    def source(self):
        return Blinded


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (BlindedDQN, RUNS["dqn"]),
        (BlindedDQN, RUNS["dqn"] | {"quantiles": 3, "munchausen": True}),
        (BlindedSAC, RUNS["sac"] | {"hidden": [8]}),
    ],
)
def test_the_losses_take_their_features_from_the_source(train, monkeypatch, kind, settings):
    def weights(**more):
        return train(**settings | more, steps=256).policy._file.weights

    built_in = weights()
    torch.testing.assert_close(weights(algorithm=kind), built_in, atol=1e-5, rtol=0)
    monkeypatch.setattr(Blinded, "is_blind", True)
    assert max(abs(one - built_in[name]).max() for name, one in weights(algorithm=kind).items()) > 1e-4
