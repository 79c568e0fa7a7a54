import statistics

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

import covey
from covey.serve import ConstantNoise, FastNormalNoise, Inferer, NoiseInjector, NormalNoise, Wrapper
from tests.helpers import ROOT, finish, launch
from tests.policies import NESTED, UNEVEN, named, random_policy, situations

FLOAT, INT = TensorProto.FLOAT, TensorProto.INT64


def onnx_model(nodes, inputs, outputs):
    inputs, outputs = (
        [helper.make_tensor_value_info(name, *port) for name, port in ports.items()]
        for ports in (inputs, outputs)
    )
    graph = helper.make_graph(nodes, "test", inputs, outputs)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8
    ).SerializeToString()


def echo(rows="batch", shape=(2,), kind=FLOAT, names=("x",), operation="Identity"):
    """Gives each input back as `NAME_out`, and as `rows` the size of the batch that it came in."""
    nodes = [helper.make_node(operation, [name], [f"{name}_out"]) for name in names]
    nodes += [
        helper.make_node("Shape", [names[0]], ["size"], end=1),
        helper.make_node("Expand", ["size", "size"], ["rows"]),
    ]
    port = (kind, [rows, *shape])
    outputs = {f"{name}_out": port for name in names} | {"rows": (INT, [rows])}
    return onnx_model(nodes, dict.fromkeys(names, port), outputs)


NOISY = echo(names=("x", "epsilon", "jitter"))


def test_inputs_and_outputs_are_listed_without_the_batch_axis():
    inferer = Inferer(echo(shape=(2, "free")))
    assert inferer.inputs == inferer.raw_inputs == {"x": ((2, None), np.float32)}
    assert inferer.outputs == {"x_out": ((2, None), np.float32), "rows": ((), np.int64)}


@given(st.lists(st.integers() | st.text(max_size=2), unique=True, max_size=20), st.integers(1, 8))
def test_each_agent_gets_its_own_answer_from_batches_up_to_the_size(agents, size):
    answers = Inferer(echo(), batch_size=size).infer(
        {agent: {"x": [n, -n]} for n, agent in enumerate(agents)}
    )
    assert list(answers) == agents
    for n, answer in enumerate(answers.values()):
        assert answer["x_out"].tolist() == [n, -n]
        assert answer["rows"] == min(size, len(agents) - n // size * size)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_model_with_a_fixed_batch_serves_any_number_of_agents(rows):
    inferer = Inferer(echo(rows))
    answers = inferer.infer({n: {"x": [n, n]} for n in range(6)})
    assert inferer.batch_size == rows
    assert [(answer["x_out"][0], answer["rows"]) for answer in answers.values()] == [
        (n, rows) for n in range(6)
    ]


def test_agents_may_differ_along_a_free_axis():
    asked = {"a": {"x": [1]}, "b": {"x": [2, 3]}, "c": {"x": [4]}}
    answers = Inferer(echo(shape=("length",), kind=INT)).infer(asked)
    assert [(a["x_out"].tolist(), a["rows"]) for a in answers.values()] == [([1], 2), ([2, 3], 1), ([4], 2)]


@pytest.mark.parametrize(
    ("observation", "words"),
    [
        ({}, "input 'speed' is missing"),
        ({"speed": [1, 2], "sped": 1}, "input 'sped' is unknown.*Did you mean 'speed'"),
        ({"speed": [1, 2, 3]}, r"input 'speed' has shape \(3,\), but the model takes \(2,\)"),
        ({"speed": [[1, 2]]}, r"input 'speed' has shape \(1, 2\)"),
        ({"speed": [1, [2]]}, "input 'speed' is ragged"),
        ({"speed": None}, "input 'speed' is not numeric"),
        ({"speed": [1, 2.5]}, "input 'speed' holds 2.5"),
        ([1, 2], "Give a dict by input name: speed"),
    ],
)
def test_a_bad_input_is_named_with_its_agent(observation, words):
    with pytest.raises(covey.ConfigError, match=f"gent 'bob'.*{words}"):
        Inferer(echo(kind=INT, names=("speed",))).infer({"ann": {"speed": [1, 2]}, "bob": observation})


@pytest.mark.parametrize(
    ("change", "mask", "words"),
    [
        ({"kind": 2}, [1, 1, 1], "'observation.kind' is outside its space"),
        ({"kind": 0.5}, [1, 1, 1], "'observation.kind' is not a whole number"),
        ({"grid": np.full((3, 4), np.nan)}, [1, 1, 1], "'observation.grid' is NaN"),
        ({"grit": 1}, [1, 1, 1], "'observation.grit' is unknown"),
        ({}, [0, 0, 0], "'action_mask' has no legal action"),
        ({}, [0, 3, 0], "'action_mask' holds values other than"),
        ({}, None, "'action_mask' is missing"),
    ],
)
def test_a_policys_inputs_must_fit_its_spaces(change, mask, words):
    policy = random_policy("ppo", NESTED, masked=True)
    good = situations(policy, 1)[0]
    asked = {n: named(*good) for n in range(3)} | {3: named(good[0] | change, mask)}
    with pytest.raises(covey.ConfigError, match=f"agent 3, the input {words}"):
        Inferer(policy, batch_size=2).infer(asked)


def test_parts_come_nested_or_by_dotted_name_but_not_both():
    policy = random_policy("ppo", spaces.Dict(a=spaces.Box(0, 1, (2,)), none=spaces.Box(0, 1, (0,))), UNEVEN)
    inferer, seen = Inferer(policy), situations(policy, 1)[0][0]
    for asked in (named(seen), {"observation.a": seen["a"]}):
        np.testing.assert_allclose(inferer.infer({0: asked})[0]["action"], policy.act(seen), rtol=1e-5)
    with pytest.raises(covey.ConfigError, match=r"'observation\.a' is given twice"):
        inferer.infer({0: named(seen) | {"observation.a": seen["a"]}})


def test_a_run_or_policy_file_is_served_and_samples_through_an_injector():
    run = ROOT / "tests/fixtures/format-1/ppo"
    policy, asked = covey.load_policy(run), {n: named(np.zeros(4)) for n in range(50)}
    for source in (run, run / "policy.safetensors"):
        inferer = Inferer(source, stochastic=True)
        greedy = NoiseInjector(inferer, "epsilon", ConstantNoise.zeros()).infer(asked)
        assert {answer["action"] for answer in greedy.values()} == {policy.act(np.zeros(4))}
        assert greedy[0]["value"] == pytest.approx(policy.value(np.zeros(4)), rel=1e-4)
        assert {a["action"] for a in NoiseInjector(inferer, "epsilon").infer(asked).values()} == {0, 1}


def test_what_cannot_be_served_is_refused(tmp_path):
    (tmp_path / "broken.onnx").write_bytes(echo()[:40])
    same = [helper.make_node("Identity", ["x"], ["y"])]
    for model, options, words in [
        (tmp_path / "absent.onnx", {}, "no file or run"),
        (tmp_path / "broken.onnx", {}, "Cannot load .*broken.onnx"),
        (3, {}, "not a int"),
        (echo(), {"batch_size": 0}, "batch_size"),
        (echo(), {"stochastic": True}, "no input 'epsilon'"),
        (echo(kind=TensorProto.STRING), {}, "'x' is a tensor.string"),
        (onnx_model(same, {"x": (FLOAT, [])}, {"y": (FLOAT, [])}), {}, "must be the batch"),
    ]:
        with pytest.raises(covey.ConfigError, match=words):
            Inferer(model, **options)
    total = [helper.make_node("ReduceSum", ["x"], ["y"], keepdims=0)]
    with pytest.raises(covey.ConfigError, match=r"'y' has shape \(\)"):
        Inferer(onnx_model(total, {"x": (FLOAT, ["batch"])}, {"y": (FLOAT, [])})).infer({0: {"x": 1}})


def test_a_swap_keeps_agents_and_wrappers_and_a_misfit_changes_nothing():
    names = ("x", "epsilon")
    served = NoiseInjector(Inferer(echo(names=names)), "epsilon", ConstantNoise(3))
    served.begin_agent("ann")
    served.swap(echo(names=names, operation="Neg"))
    for misfit, words in [
        (echo(), "input 'epsilon' is absent"),
        (NOISY, "input 'jitter' is float32.2., and was absent"),
        (echo(names=names, shape=(3,)), r"input 'x' is float32\[3\], and was float32\[2\]"),
        (b"junk", "Cannot load"),
    ]:
        with pytest.raises(covey.ConfigError, match=words):
            served.swap(misfit)
    answer = served.infer({"ann": {"x": [1, 2]}})["ann"]
    assert (answer["x_out"].tolist(), answer["epsilon_out"].tolist()) == ([-1, -2], [-3, -3])
    assert served.agents == {"ann"}


def test_an_agent_begins_once_and_ends_once():
    inferer = Inferer(echo())
    inferer.begin_agent(1)
    with pytest.raises(covey.ConfigError, match="1 has already begun"):
        inferer.begin_agent(1)
    inferer.end_agent(1)
    with pytest.raises(covey.ConfigError, match="1 cannot end"):
        inferer.end_agent(1)
    assert not inferer.agents


class Spy(Wrapper):
    def __init__(self, inner):
        super().__init__(inner)
        self.calls = []

    def begin_agent(self, agent):
        self.calls.append(("begin", agent))
        super().begin_agent(agent)

    def end_agent(self, agent):
        self.calls.append(("end", agent))
        super().end_agent(agent)

    def infer(self, observations):
        self.calls.append(("infer", *observations))
        return super().infer(observations)


def test_two_injectors_stack_and_pass_everything_through_once():
    spy = Spy(Inferer(NOISY, batch_size=5))
    first = NoiseInjector(spy, "epsilon", ConstantNoise.ones())
    second = NoiseInjector(first, "jitter", ConstantNoise(-2.5))
    assert (list(first.inputs), list(second.inputs)) == (["x", "jitter"], ["x"])
    assert list(second.raw_inputs) == ["x", "epsilon", "jitter"]
    assert (second.batch_size, second.outputs) == (5, spy.inner.outputs)

    asked = {"ann": {"x": [1, 2]}, "bob": {"x": [3, 4]}}
    second.begin_agent("ann")
    assert spy.inner.agents == {"ann"}
    answer = second.infer(asked)["bob"]
    second.end_agent("ann")
    assert [value.tolist() for value in answer.values()] == [[3, 4], [1, 1], [-2.5, -2.5], 2]
    assert spy.calls == [("begin", "ann"), ("infer", "ann", "bob"), ("end", "ann")]
    assert asked == {"ann": {"x": [1, 2]}, "bob": {"x": [3, 4]}}
    assert second.infer({}) == {}


def test_default_noise_is_fresh_for_each_input_agent_and_call_and_repeats_in_a_new_injector():
    def draws():
        served = NoiseInjector(NoiseInjector(Inferer(NOISY), "epsilon"), "jitter")
        assert isinstance(served.noise, NormalNoise)
        calls = [served.infer({n: {"x": [0, 0]} for n in range(3)}) for _ in range(2)]
        return np.array([[a["epsilon_out"], a["jitter_out"]] for call in calls for a in call.values()])

    assert len(np.unique(draws())) == 24
    assert np.array_equal(draws(), draws())


def test_a_users_own_noise_is_drawn_once_a_call():
    class Ramp:
        def draw(self, shape):
            return np.arange(np.prod(shape)).reshape(shape)

    answers = NoiseInjector(Inferer(echo(), batch_size=2), "x", Ramp()).infer({name: {} for name in "abc"})
    assert [answer["x_out"].tolist() for answer in answers.values()] == [[0, 1], [2, 3], [4, 5]]


def test_an_injectors_mistakes_are_named():
    class Flat:
        def draw(self, shape):
            return np.zeros(3)

    inferer = Inferer(NOISY)
    served = NoiseInjector(inferer, "epsilon")
    for mistake, words in [
        (lambda: NoiseInjector(inferer, "epsilom"), "'epsilom' is unknown.*Did you mean 'epsilon'"),
        (lambda: NoiseInjector(Inferer(echo()), "epsilon"), "stochastic=True"),
        (lambda: NoiseInjector(served, "epsilon"), "already filled"),
        (lambda: NoiseInjector(inferer, "x", NormalNoise), "an object with draw"),
        (lambda: NoiseInjector("policy.onnx", "x"), "not a str"),
        (lambda: NoiseInjector(Inferer(echo(kind=INT)), "x"), "input of floats"),
        (lambda: NoiseInjector(Inferer(echo(shape=("free",))), "x"), "fixed shape"),
        (lambda: NoiseInjector(inferer, "x", Flat()).infer({0: {}}), r"'x' has shape \(3,\)"),
        (lambda: served.infer({0: {"epsilon": [0, 0]}}), "'epsilon' is filled by a NoiseInjector"),
    ]:
        with pytest.raises(covey.ConfigError, match=words):
            mistake()


@pytest.mark.parametrize("kind", [NormalNoise, FastNormalNoise])
def test_normal_noise_is_seeded_independent_and_standard(kind):
    noise = kind(1).draw((50_001, 3))
    assert noise.dtype == np.float32 and noise.shape == (50_001, 3)
    assert np.array_equal(noise, kind(1).draw((50_001, 3)))
    assert not np.array_equal(noise, kind(2).draw((50_001, 3)))
    np.testing.assert_allclose(np.cov(noise.T), np.eye(3), atol=0.02)
    for point in np.linspace(-3, 3, 13):
        chance = statistics.NormalDist().cdf(point)
        assert abs((noise < point).mean() - chance) < 4 * np.sqrt(chance * (1 - chance) / noise.size)


@given(st.lists(st.integers(0, 3), max_size=3).map(tuple))
def test_every_source_gives_float32_of_any_shape(shape):
    for source in (NormalNoise(), FastNormalNoise(), ConstantNoise(7)):
        noise = source.draw(shape)
        assert (noise.shape, noise.dtype) == (shape, np.float32)


def test_serving_an_exported_policy_imports_neither_ray_nor_torch(tmp_path):
    policy = random_policy("ppo")
    covey.export(policy, tmp_path / "policy.onnx", stochastic=True)
    script = (
        "import sys; from covey.serve import *;"
        "served = NoiseInjector(Inferer('policy.onnx'), 'epsilon', ConstantNoise.zeros());"
        "answers = served.infer({0: {'observation': [1, 0, 1, 0]}});"
        "print(answers[0]['action'], {'ray', 'torch'} & set(sys.modules))"
    )
    assert finish(launch("-c", script, cwd=tmp_path)) == f"{policy.act([1, 0, 1, 0])} set()\n"
