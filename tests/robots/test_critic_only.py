"""Entries of the observation that a critic sees, and the actor never does."""

import numpy as np
import pytest
import torch
from torch import nn

import covey
from covey.common.errors import ConfigError
from covey.serve import Inferer, MemoryTracker
from tests.helpers import series, stopped_at
from tests.robots.simulators import Hidden

PPO = {"algorithm": "ppo", "steps": 2_048}
SAC = {"algorithm": "sac", "steps": 400, "warmup_steps": 100, "samples_per_insert": 64, "hidden": [32, 32]}
MEMORY = {"memory": "gru", "memory_size": 8}
HIDING = {"env": Hidden, "critic_only": "secret", "gamma": 0.5}
EACH = pytest.mark.parametrize(
    "settings", [PPO, SAC, PPO | MEMORY, SAC | MEMORY], ids=["ppo", "sac", "ppo-gru", "sac-gru"]
)


def observation(seen, bonus):
    return {"seen": np.float32([seen]), "secret": {"bonus": np.float32([bonus]), "kind": int(bonus) % 3}}


@EACH
def test_actions_never_depend_on_them(train, settings):
    policy = train(**settings, **HIDING).policy

    def actions(make):
        player = policy.player()
        return [float(player.act(make(seen))[0]) for seen in np.linspace(-1, 1, 9)]

    without = actions(lambda seen: {"seen": np.float32([seen])})
    assert len(set(without)) == 9
    assert (
        without == actions(lambda seen: observation(seen, 9)) == actions(lambda seen: observation(seen, -7))
    )
    # As in training, where the inputs do hold them.
    module, inputs = policy._module, policy._module.spaces.empty(4)
    steps = []
    for bonus in (5.0, float("nan")):
        inputs["observation.secret.bonus"][:] = bonus
        tensors = {name: torch.tensor(column) for name, column in inputs.items()}
        action, _, memory = module.step(tensors, torch.ones(4, 1), module.initial_memory(4))
        steps.append((action.tolist(), memory.tolist()))
    assert steps[0] == steps[1]


@EACH
def test_a_resume_is_exact(train, fresh, settings):
    result = covey.resume(stopped_at(settings["steps"] // 2, **fresh(**settings, **HIDING)).dir)
    assert (result.weights_sha256, result.exact) == (train(**settings, **HIDING).weights_sha256, True)


@pytest.mark.parametrize("more", [{}, pytest.param(MEMORY, marks=pytest.mark.slow)])
def test_ppos_critic_explains_what_the_actor_cannot_see(train, more):
    result = train("ppo", **HIDING | {"gamma": 0.0}, steps=12_000, initial_std=0.3, **more)
    assert series(result.dir, "losses/explained_variance")[-1][1] > 0.95
    # The actor's own signal is a twentieth of the reward's spread, and is learned all the same.
    player = result.policy.player()
    assert all(abs(player.act({"seen": [seen]})[0] - seen) < 0.3 for seen in (-0.7, 0, 0.7))
    assert abs(result.policy.player().value({"seen": [0.0]})) < 1.5


@pytest.mark.parametrize("more", [{}, pytest.param(MEMORY, marks=pytest.mark.slow)])
def test_sacs_critic_values_them(train, more):
    policy = train(**SAC | HIDING | {"gamma": 0.0, "steps": 1_600, "samples_per_insert": 128}, **more).policy
    values = [policy.player().value(observation(0, bonus)) for bonus in (-6, 6)]
    assert values == pytest.approx([-6, 6], abs=1)
    with pytest.raises(ConfigError, match=r"observation\.secret\.bonus is missing"):
        policy.player().value({"seen": [0.0]})


@pytest.mark.parametrize("settings", [PPO, SAC, pytest.param(SAC | MEMORY, marks=pytest.mark.slow)])
def test_the_exported_file_does_without_them(train, tmp_path, settings):
    result = train(**settings, **HIDING)
    covey.export(result.dir, path := tmp_path / "policy.onnx")
    inferer = MemoryTracker(Inferer(path)) if "memory" in settings else Inferer(path)
    assert list(inferer.inputs) == ["observation.seen"]
    assert ("value" in inferer.outputs) == (settings["algorithm"] == "ppo")
    for agent, given in enumerate([{"seen": [0.5]}, observation(0.5, 3)]):
        inferer.begin_agent(agent)
        action = inferer.infer({agent: {"observation": given}})[agent]["action"]
        assert action == pytest.approx(result.policy.player().act(given), abs=1e-4)


def test_your_own_network_gets_only_the_actors_entries(train):
    class Own(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            assert shapes == {"seen": (1,), "secret.kind": ()}
            self.layer = nn.Linear(1, 4)

        def forward(self, parts):
            return self.layer(parts["seen"])

    assert train(
        "ppo", Hidden, critic_only=["secret.bonus"], network=Own, raw_observations=True, steps=1
    ).updates


def test_from_the_command_line_and_on_to_a_fit(command):
    env = "tests.robots.simulators:Hidden"
    assert (
        command(f"train ppo {env} --critic-only secret.bonus secret.kind --steps 1 --inline --dir run")[0]
        == 0
    )
    assert command("record run data.parquet --episodes 3")[0] == 0
    for algorithm in ("ppo --clone-epochs 1", "sac"):
        assert (
            command(f"fit {algorithm} data.parquet --critic-only secret --epochs 1 --dir {algorithm[:3]}")[0]
            == 0
        )
        assert covey.load_policy(algorithm[:3]).act({"seen": [0.0]}).shape == (1,)
    assert command("train --init-from run --steps 1 --inline --dir on")[0] == 0
    assert covey.load_policy("on").act({"seen": [0.0]}).shape == (1,)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"critic_only": "secrets"}, "'secrets', which is no entry .* Did you mean 'secret'.* secret.bonus"),
        ({"critic_only": ["secret", "seen"]}, "names the whole observation"),
        ({"env": "Pendulum-v1"}, "is one array. Make it a Dict"),
    ],
)
def test_refusals(train, settings, words):
    with pytest.raises(ConfigError, match=words):
        train("ppo", **HIDING | settings)
