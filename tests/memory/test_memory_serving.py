"""A policy with memory outside its run: played, exported and served."""

import numpy as np
import onnxruntime
import pytest
import tract

import covey
from covey.serve import ConstantNoise, Inferer, MemoryTracker, NoiseInjector
from tests.covey.serving.test_serve import echo
from tests.policies import FLAT, MIXED, NESTED, THREE, UNEVEN, named, random_policy, situations

SMALL = {"hidden": [8], "memory_size": 5}


@pytest.fixture(scope="module")
def policy():
    return random_policy("ppo", masked=True, memory="lstm", feed_previous=True, **SMALL)


def episode(policy, cases):
    """Each step's action and value. The rewards are 1, 2, 3 and so on."""
    player = policy.player()
    return [
        (player.value(*case, reward=step), player.act(*case, reward=step))[::-1]
        for step, case in enumerate(cases)
    ]


def test_the_stateless_calls_name_the_player(policy):
    for call in (policy.act, policy.value, lambda *case: policy.act_batch([case[0]])):
        with pytest.raises(covey.ConfigError, match=r"policy\.player\(\)"):
            call(*situations(policy, 1)[0])
    with pytest.raises(covey.ConfigError, match="to_rllib"):
        covey.to_rllib(policy)


def test_a_player_remembers_until_it_is_reset_and_asks_for_the_reward(policy):
    (case,), player = situations(policy, 1), policy.player()
    first = player.value(*case)
    player.act(*case)
    with pytest.raises(covey.ConfigError, match="needs reward="):
        player.act(*case)
    assert len({first, player.value(*case, reward=0), player.value(*case, reward=5)}) == 3
    player.reset()
    assert player.value(*case, reward=5) == first


def test_envs_of_one_player_share_nothing(policy):
    cases, player = [situations(policy, 6, seed) for seed in range(3)], policy.player(envs=3)
    alone = [episode(policy, own) for own in cases]
    alone[1][4:] = episode(policy, cases[1][4:])
    for step in range(6):
        player.reset(np.array([False, step == 4, False]))
        seen, masks = map(list, zip(*(own[step] for own in cases), strict=True))
        reward = [step, step % 4, step]
        values, actions = player.value(seen, masks, reward=reward), player.act(seen, masks, reward=reward)
        np.testing.assert_allclose(np.transpose([actions, values]), [own[step] for own in alone], atol=1e-5)
    with pytest.raises(covey.ConfigError, match="for 3 envs, and was given 2"):
        player.act(seen[:2], masks[:2])
    with pytest.raises(covey.ConfigError, match="one true or false for each of 3"):
        player.reset([0, 2])


def test_a_policy_without_memory_has_a_player_too():
    policy = random_policy("dqn")
    cases = situations(policy, 9)
    assert episode(policy, cases) == [(policy.act(*case), policy.value(*case)) for case in cases]


@pytest.mark.parametrize(
    ("algorithm", "spaces", "settings"),
    [
        ("ppo", (FLAT, THREE, True), {"memory": "lstm", "feed_previous": True}),
        ("dqn", (FLAT, THREE, True), {"memory": "gru", "value_rescaling": True}),
        pytest.param("dqn", (FLAT, THREE, True), {"memory": "gru", "quantiles": 4}, marks=pytest.mark.slow),
        pytest.param(
            "ppo", (NESTED, MIXED), {"memory": "gru", "feed_previous": True}, marks=pytest.mark.slow
        ),
        pytest.param("ppo", (), {"memory": "torch.nn:RNNCell", "shared_tower": True}, marks=pytest.mark.slow),
    ],
)
def test_the_onnx_file_carries_the_memory_in_onnxruntime_and_tract(tmp_path, algorithm, spaces, settings):
    policy, path = random_policy(algorithm, *spaces, **settings, **SMALL), tmp_path / "policy.onnx"
    covey.export(policy, path)
    session = onnxruntime.InferenceSession(path)
    runnable = tract.onnx().model_for_path(str(path)).into_optimized().into_runnable()
    inputs, cases = {port.name: port.shape for port in session.get_inputs()}, situations(policy, 8)
    assert [port.name for port in session.get_outputs()][-2:] == ["value", "next_memory"]
    for run in (
        lambda given: session.run(None, {name: given[name] for name in inputs}),
        lambda given: [value.to_numpy().copy() for value in runnable.run([given[name] for name in inputs])],
    ):
        memory = np.zeros((1, inputs["memory"][1]), np.float32)
        for step, ((seen, mask), (action, value)) in enumerate(
            zip(cases, episode(policy, cases), strict=True)
        ):
            given = {name: part.read(seen) for name, part in policy._module.spaces.parts.items()}
            given |= {"action_mask": mask if mask is not None else 0, "previous_reward": step}
            *actions, valued, memory = run(
                {name: np.float32([one]) for name, one in given.items()} | {"memory": memory}
            )
            assert valued[0] == pytest.approx(value, abs=1e-4)
            assert (
                actions[-1][0].tolist()
                == np.asarray(action["more"][2] if len(actions) > 1 else action).tolist()
            )


def test_recurrent_sac_is_exported_with_the_cells_of_its_actor_and_its_critic(tmp_path):
    policy = random_policy("sac", FLAT, UNEVEN, memory="gru", feed_previous=True, **SMALL)
    covey.export(policy, tmp_path / "sac.onnx")
    served, cases = MemoryTracker(Inferer(tmp_path / "sac.onnx")), situations(policy, 4)
    served.begin_agent(0)
    for step, ((seen, _), (action, value)) in enumerate(zip(cases, episode(policy, cases), strict=True)):
        answer = served.infer({0: {"observation": seen, "previous_reward": step}})[0]
        np.testing.assert_allclose([*answer["action"], answer["value"]], [*action, value], atol=1e-3)


@pytest.mark.parametrize("order", [1, -1])
def test_served_agents_keep_their_own_memory_with_noise_on_either_side(policy, order):
    served = Inferer(policy, batch_size=2, stochastic=True)
    for wrap in [MemoryTracker, lambda inner: NoiseInjector(inner, "epsilon", ConstantNoise.zeros())][
        ::order
    ]:
        served = wrap(served)
    assert (list(served.inputs), list(served.outputs)) == (
        ["observation", "action_mask", "previous_reward"],
        ["action", "value"],
    )
    generator, cases = np.random.default_rng(0), situations(policy, 5)
    expected, steps = episode(policy, cases), {}
    for _ in range(20):
        asked = [int(agent) for agent in generator.permutation(4)[:3]]
        for agent in set(asked) - steps.keys():
            served.begin_agent(agent)
            steps[agent] = 0
        given = {agent: named(*cases[steps[agent]]) | {"previous_reward": steps[agent]} for agent in asked}
        with pytest.raises(covey.ConfigError, match="has no memory"):
            served.infer(given | {"stranger": given[asked[0]]})
        for agent, answer in served.infer(given).items():
            assert (answer["action"], answer["value"]) == pytest.approx(expected[steps[agent]], abs=1e-4)
            steps[agent] += 1
            if steps[agent] == 5:
                served.end_agent(agent)
                del steps[agent]


def test_a_nan_does_not_get_into_a_memory():
    served = MemoryTracker(Inferer(echo(names=("x", "h"))), {"h": "x_out"})
    served.begin_agent("ann")
    served.begin_agent("bob")
    with pytest.raises(covey.ConfigError, match="For agent 'bob', the next 'h' would be NaN"):
        served.infer({"ann": {"x": [1, 1]}, "bob": {"x": [np.nan, 1]}})
    answers = served.infer({"ann": {"x": [1, 1]}, "bob": {"x": [1, 1]}})
    assert not any(answer["h_out"].any() for answer in answers.values())


def test_any_model_with_pairs_is_tracked():
    served = MemoryTracker(Inferer(echo(names=("x", "h"), operation="Exp")), {"h": "x_out"})
    served.begin_agent("ann")
    answers = [served.infer({"ann": {"x": [0, 0]}})["ann"]["h_out"][0] for _ in range(2)]
    assert answers == pytest.approx([1, np.e])
    assert MemoryTracker(Inferer(echo(names=("h", "c")))).pairs == {"h": "h_out", "c": "c_out"}
    for pairs, message in (
        ({"h": "rows"}, "an output that fits"),
        ({"y": "h_out"}, "no input 'y'"),
        ({}, "No input"),
        (["h"], "pairs gives each input its output"),
    ):
        with pytest.raises(covey.ConfigError, match=message):
            MemoryTracker(Inferer(echo(names=("h",))), pairs)
