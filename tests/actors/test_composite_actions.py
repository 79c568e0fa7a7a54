"""Dict and Tuple actions, from the distribution to the exported file."""

import copy
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, iterate
from pyarrow import parquet
from torch import distributions

import covey
from covey.actors.policies.distributions import Product
from covey.actors.policies.policy import to_tensors
from covey.actors.spaces import Spaces
from covey.learners.data.reading import read_rollouts
from covey.learners.update.compiling import graphs
from covey.serve import Inferer
from tests.helpers import ROOT, series, stopped_at
from tests.policies import FLAT, MIXED, THREE, UNEVEN, mask_for, named, random_policy, situations

DELIVERY = f"{ROOT}/examples/delivery.py:Delivery"
SMALL = {"algorithm": "ppo", "steps": 192, "envs_per_actor": 3, "rollout_steps": 16, "epochs": 2}
KINDS = {
    "mixed": (MIXED, True),
    "one choice and an amount": (spaces.Tuple([UNEVEN, THREE]), True),
    "choices": (spaces.Dict({2: THREE, 7: spaces.Discrete(4)}), True),
    "amounts": (spaces.Tuple([UNEVEN, spaces.Dict(a=spaces.Box(-1, 1, (2, 2)))]), False),
}


def is_legal(space, action, mask):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return all(is_legal(space[key], action[key], mask and mask[key]) for key in keys)
    if mask is None:
        return True
    if isinstance(space, spaces.MultiBinary):
        return ((mask == 2) | (mask == action)).all()
    indices = np.atleast_1d(action - space.start)
    return all(own[index] for own, index in zip(mask if space.shape else [mask], indices, strict=True))


class Strict(gym.Env):
    """Raises for an action that is illegal or outside its space, and shows the last one's trace."""

    def __init__(self, kind="mixed", where="info", locked=False):
        self.action_space, self.masked = copy.deepcopy(KINDS[kind])
        self.observation_space, self.where = copy.deepcopy(FLAT), where
        if locked:  # It cannot be saved, so a resume has to play its actions again.
            self.lock = threading.Lock()

    def action_masks(self):
        return self.mask

    def show(self):
        self.mask = mask_for(self.action_space, self.np_random) if self.masked else None
        info = {"action_mask": self.mask} if self.masked and self.where == "info" else {}
        return np.float32([np.sin(self.trace), np.cos(self.trace), self.time / 7, 0]), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.trace = 0, 0.0
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action) and is_legal(self.action_space, action, self.mask)
        self.time, self.trace = (
            self.time + 1,
            self.trace + float(spaces.flatten(self.action_space, action).cumsum().sum()),
        )
        observation, info = self.show()
        return observation, float(observation[0]), False, self.time == 7, info


def vector_of_strict(num_envs, mode):
    return VectorWrapper(SyncVectorEnv([Strict] * num_envs, autoreset_mode=AutoresetMode(mode)))


def test_probabilities_and_entropies_are_those_of_the_parts_together():
    actions = Spaces(FLAT, spaces.Dict(a=UNEVEN, b=THREE, c=spaces.Discrete(2)), True).actions
    product, rows = Product(actions, 0.5), 20_000
    outputs = torch.tensor([0.5, -1, 0.2, 1, 0, 0.3, -0.2, 0.1]).expand(rows, -1)
    mask = torch.tensor([True, False, True, True, True]).expand(rows, -1)
    noise = product.perturbation(torch.randn(rows, 8, generator=torch.Generator().manual_seed(0)))
    with torch.no_grad():
        action, log_prob = product.sample(outputs, mask, noise)
        again, entropy = product.assess(outputs, mask, action)
    parts = [
        (distributions.Categorical(logits=torch.tensor([0.5, -np.inf, 0.2])), action[:, 0]),
        (distributions.Categorical(logits=outputs[0, 3:5]), action[:, 1]),
        (distributions.Independent(distributions.Normal(outputs[0, 5:], 0.5), 1), action[:, 2:]),
    ]
    torch.testing.assert_close(log_prob, sum(part.log_prob(own) for part, own in parts))
    torch.testing.assert_close(again, log_prob)
    torch.testing.assert_close(entropy, sum(part.entropy() for part, _ in parts).expand(rows))
    for part, own in parts[:2]:
        torch.testing.assert_close(own.long().bincount() / rows, part.probs, atol=0.015, rtol=0)
    torch.testing.assert_close(action[:, 2:].std(0), torch.full((3,), 0.5), atol=0.015, rtol=0)


def test_it_learns_both_the_choice_and_the_amount(train):
    result = train(
        "ppo", DELIVERY, steps=12_000, gamma=0, rollout_steps=32, learning_rate=3e-3, initial_std=0.3
    )
    # The right truck with the best constant load earns 7.5.
    assert result.env_errors == 0 and covey.evaluate(result.dir, episodes=20).mean_return > 9.5


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        *((Strict, {"env_args": {"kind": kind}}) for kind in KINDS),
        (Strict, {"env_args": {"locked": True}}),
        (Strict, {"env_args": {"where": "method"}, "action_mask_from": "method"}),
        *((vector_of_strict, {"env_args": {"mode": mode}}) for mode in ("NextStep", "SameStep")),
    ],
)
def test_only_legal_actions_are_taken_and_a_resume_is_exact(fresh, env, settings):
    seen = []
    metrics = [covey.Metric("seen", "action", lambda step: seen.append(step.action))]
    settings = {"env": env, **SMALL, **settings}
    whole = covey.train(**fresh(**settings, metrics=metrics))
    stopped = stopped_at(48, **fresh(**settings))
    resumed = covey.resume(stopped.dir)
    assert stopped.steps < whole.steps
    assert (resumed.weights_sha256, resumed.exact, whole.env_errors) == (whole.weights_sha256, True, 0)
    assert seen and all(map(whole.policy.action_space.contains, seen))
    assert covey.evaluate(whole.dir, episodes=2, stochastic=True).mean_length == 7


@pytest.mark.slow
def test_a_traced_update_learns_what_the_plain_one_does(fresh, monkeypatch):
    traces = []
    monkeypatch.setattr(graphs, "compile_graph", lambda module, *_: traces.append(module) or module)
    plain, traced = (covey.train(**fresh(env=DELIVERY, compile=on, **SMALL)) for on in (False, True))
    assert len(traces) == 1
    for name, weights in plain.policy._file.weights.items():
        np.testing.assert_allclose(traced.policy._file.weights[name], weights, atol=1e-4)


def test_check_takes_them_and_dqn_refuses_them(command):
    status, said = command(f"check {__name__}:Strict")
    assert status == 0 and "No faults found" in said
    status, said = command(f"train dqn {DELIVERY} --inline")
    assert status == 2 and "DQN needs Discrete actions" in said and "Use PPO" in said


def test_a_spread_needs_a_box_among_the_parts(train):
    assert train(env=Strict, initial_std=0.5, **SMALL).state == "finished"
    with pytest.raises(covey.ConfigError, match="initial_std has no effect"):
        train(env=Strict, env_args={"kind": "choices"}, initial_std=0.5, **SMALL)


def test_a_mask_may_be_nested_partial_or_flat():
    read = Spaces(FLAT, MIXED, True).choices.read_mask
    nested = {"aim": None, "kind": [0, 1, 1], "more": ([2, 0], None, ([1, 0], [0, 0, 1, 1]))}
    flags = [0, 1, 1, 1, 1, 1, 0, 1, 0, 0, 0, 1, 1]
    assert read(nested).tolist() == read([0, 1, 1, 2, 0, 1, 0, 0, 0, 1, 1]).tolist() == flags
    assert read({"kind": [0, 1, 1]}).tolist() == [0] + [1] * 12


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"kind": [0, 0, 0]}, "action_mask.kind has no legal action"),
        ({"kind": [1, 1]}, "action_mask.kind has 2 entries"),
        ({"knid": [1, 1, 1]}, "has the key 'knid', and the actions have 'aim', 'kind', 'more'"),
        ({"aim": [1, 1, 1]}, "action_mask.aim cannot apply to a Box"),
        ({"more": ([2, 2], None)}, "action_mask.more must be 3 masks"),
        ({"more": ([2, 3], None, None)}, "action_mask.more.0 of a MultiBinary"),
        (([1, 1, 1], None), "must be a dict"),
        ([1, 1, 1], "needs 3 for action.kind, 2 for action.more.0, 6 for action.more.2"),
    ],
)
def test_a_bad_mask_is_named_by_its_part(mask, message):
    with pytest.raises(covey.ConfigError, match=message):
        random_policy("ppo", FLAT, MIXED, True).act(np.zeros(4), mask)


def test_a_batch_is_what_a_vector_env_takes():
    policy, envs = random_policy("ppo", FLAT, MIXED, True), SyncVectorEnv([Strict] * 5)
    observations, info = envs.reset(seed=0)
    actions = policy.act_batch(observations, info["action_mask"])
    assert envs.action_space.contains(actions)
    for action, observation, env in zip(
        iterate(batch_space(MIXED, 5), actions), observations, envs.envs, strict=True
    ):
        np.testing.assert_allclose(
            spaces.flatten(MIXED, action), spaces.flatten(MIXED, policy.act(observation, env.mask)), rtol=1e-4
        )
    envs.step(policy.act_batch(observations, info["action_mask"], greedy=False))


@pytest.mark.parametrize("kind", KINDS)
def test_a_recording_is_read_back_as_it_was_played_and_can_be_fitted(train, tmp_path, kind):
    result, path = train(env=Strict, env_args={"kind": kind}, **SMALL), tmp_path / "played.parquet"
    covey.record(result.dir, path, episodes=4)
    module = result.policy._module
    (rollout,) = read_rollouts(path, module.spaces)
    inputs = to_tensors({name: column[:-1, 0] for name, column in rollout.inputs.items()})
    log_prob = module.assess(inputs, torch.tensor(rollout.action[:, 0]))[0].detach()
    np.testing.assert_allclose(log_prob, rollout.extras["log_prob"][:, 0], atol=1e-3)
    fitted = covey.fit(
        "ppo", path, dir=tmp_path / "fit", epochs=1, clone_epochs=2, progress=False, tensorboard=False
    )
    assert (
        series(fitted.dir, "losses/clone_loss") and fitted.policy.action_space == result.policy.action_space
    )


def test_a_recorded_part_outside_its_space_is_named(train, tmp_path):
    path = tmp_path / "played.parquet"
    covey.record(train(env=DELIVERY, **SMALL).dir, path, episodes=1)
    steps = parquet.read_table(path).to_pylist()
    assert steps[0]["actions"].keys() == {"load", "truck"} and steps[0]["unclipped_actions"].keys() == {
        "load"
    }
    steps[3]["actions"]["truck"] = 9
    with pytest.raises(covey.ConfigError, match=r"row 3, column 'actions\.truck' is outside"):
        covey.fit("ppo", [steps], env=DELIVERY, dir=tmp_path / "fit")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "mixed" else pytest.mark.slow) for kind in KINDS]
)
def test_an_exported_policy_has_an_output_for_each_part(tmp_path, kind):
    import tract

    space, masked = KINDS[kind]
    policy, path = random_policy("ppo", FLAT, space, masked), tmp_path / "policy.onnx"
    covey.export(policy, path, stochastic=True)
    covey.export(policy, tmp_path / "policy.safetensors")
    module, cases = policy._module, situations(policy, 14)
    actions, zeros = module.spaces.actions, np.zeros(module.noise_size, np.float32)
    for model in (path, tmp_path / "policy.safetensors"):
        inferer = Inferer(model, stochastic=True)
        assert list(inferer.outputs) == [*(part.name for part in actions.parts), "value"]
        answers = inferer.infer({n: named(*case) | {"epsilon": zeros} for n, case in enumerate(cases)})
        for answer, case in zip(answers.values(), cases, strict=True):
            action = actions.nest([answer[part.name] for part in actions.parts])
            assert space.contains(action) and is_legal(space, action, case[1])
            np.testing.assert_allclose(
                spaces.flatten(space, action), spaces.flatten(space, policy.act(*case)), rtol=1e-4, atol=1e-3
            )

    columns = {"observation": np.float32([seen for seen, _ in cases])}
    if masked:
        choices = module.spaces.choices
        columns["action_mask"] = np.float32(
            [choices.write_mask(choices.read_mask(mask)) for _, mask in cases]
        )
    columns["epsilon"] = np.random.default_rng(0).standard_normal((len(cases), len(zeros)), np.float32)
    given = (
        tract.onnx().model_for_path(str(path)).into_optimized().into_runnable().run(list(columns.values()))
    )
    for value, expected in zip(given, inferer._model.run(columns).values(), strict=True):
        np.testing.assert_allclose(value.to_numpy(), expected, rtol=1e-4, atol=1e-3)
