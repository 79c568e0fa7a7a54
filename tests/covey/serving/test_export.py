import json
import sys

import numpy as np
import onnx
import pytest
import torch
import tract
from gymnasium import spaces

import covey
from covey.actors.serving.graph import PolicyGraph
from covey.actors.serving.self_check import require_agreement
from covey.actors.spaces import Spaces
from covey.cli import main
from covey.serve import Inferer
from tests.covey.test_docs import blocks
from tests.envs import Counter, tiny_network
from tests.helpers import ROOT, finish, launch
from tests.policies import FLAT, IMAGE, NESTED, THREE, UNEVEN, named, random_policy, situations

FIXTURES = ROOT / "tests/fixtures/format-1"
BITS = spaces.MultiBinary([2, 2])
GRID = spaces.MultiDiscrete([[2, 4], [3, 3]], start=[[-1, 10], [0, 1]])
TASKS = {
    "dqn flat": ("dqn", FLAT, THREE, False, {"dueling": False}),
    "dqn nested": ("dqn", NESTED, THREE, False, {"normalize_observations": True}),
    "dqn image": ("dqn", IMAGE, THREE, False, {}),
    "dqn masked": ("dqn", spaces.Discrete(9), spaces.Discrete(5, start=3), True, {"dueling": True}),
    "dqn own network": ("dqn", FLAT, THREE, False, {"network": "tests.envs:tiny_network"}),
    "ppo own network": ("ppo", NESTED, THREE, False, {"network": "tests.policies:Mixer"}),
    "ppo flat": ("ppo", FLAT, THREE, False, {"activation": "elu"}),
    "ppo nested": ("ppo", NESTED, THREE, False, {"activation": "silu"}),
    "ppo image": ("ppo", IMAGE, THREE, False, {"shared_tower": True}),
    "ppo masked": ("ppo", FLAT, spaces.Discrete(5), True, {}),
    "ppo continuous": ("ppo", NESTED, UNEVEN, False, {"activation": "relu"}),
    "ppo grey image": ("ppo", spaces.Box(0, 255, (16, 16), np.uint8), THREE, False, {}),
    "ppo stacked images": ("ppo", spaces.Box(0, 255, (2, 8, 8, 3), np.uint8), THREE, False, {}),
    "ppo float image": (
        "ppo",
        spaces.Box(-np.inf, np.inf, (3, 60, 60)),
        THREE,
        False,
        {"normalize_observations": True},
    ),
    "ppo masked grid": ("ppo", FLAT, GRID, True, {}),
    "ppo masked bits": ("ppo", FLAT, BITS, True, {}),
    "ppo whole amounts": ("ppo", FLAT, spaces.Box(-3, 9, (2, 2), np.int32), False, {}),
    "ppo float64 amounts": ("ppo", FLAT, spaces.Box(-0.1, 0.1, (5,), np.float64), False, {}),
    "ppo one unbounded amount": ("ppo", FLAT, spaces.Box(-np.inf, np.inf, ()), False, {}),
}
QUICK = ("dqn masked", "dqn image", "ppo continuous")


def tasks(names, quick=()):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def policy_for(task):
    *arguments, settings = TASKS[task]
    return random_policy(*arguments, **settings)


def runtimes(path):
    """Functions from float32 columns by name to the action and the value."""
    import onnxruntime  # After export has, which turns its telemetry off.

    session = onnxruntime.InferenceSession(path)
    names = [port.name for port in session.get_inputs()]
    runnable = tract.onnx().model_for_path(str(path)).into_optimized().into_runnable()
    return {
        "onnxruntime": lambda columns: session.run(["action", "value"], columns),
        "tract": lambda columns: [
            value.to_numpy().copy() for value in runnable.run([columns[name] for name in names])
        ],
    }


def columns_of(policy, cases):
    parts = policy._module.spaces.parts
    columns = {name: np.float32([part.read(seen) for seen, _ in cases]) for name, part in parts.items()}
    if cases[0][1] is not None:
        columns["action_mask"] = np.float32([np.concatenate(mask, axis=None) for _, mask in cases])
    return columns


def assert_agreement(policy, path, cases, **more):
    """In both runtimes, at batch sizes 1 and 7."""
    actions = np.array([policy.act(*case) for case in cases])
    values = np.array([policy.value(*case) for case in cases])
    assert len(np.unique(actions, axis=0)) > 1
    space = policy.action_space
    is_real = space.dtype.kind == "f"
    slack = 1e-4 * np.minimum(space.high - space.low, 10) if is_real else 0
    for runtime, run in runtimes(path).items():
        for rows in (1, 7):
            extra = {name: np.float32([row] * rows) for name, row in more.items()}
            batches = [columns_of(policy, cases[at : at + rows]) | extra for at in range(0, len(cases), rows)]
            action, value = map(np.concatenate, zip(*map(run, batches), strict=True))
            assert action.dtype == value.dtype == np.float32
            assert action.shape == actions.shape and (np.abs(action - actions) <= slack).all(), runtime
            assert all(space.contains(np.asarray(row, space.dtype)) for row in action), runtime
            np.testing.assert_allclose(value, values, rtol=1e-4, atol=1e-4, err_msg=runtime)


@pytest.mark.parametrize("task", tasks(TASKS, QUICK))
def test_both_runtimes_and_the_inferer_agree_with_the_policy(task, tmp_path):
    policy, path = policy_for(task), tmp_path / "policy.onnx"
    covey.export(policy, path)
    cases = situations(policy, 28)
    assert_agreement(policy, path, cases)

    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    for port in (*model.graph.input, *model.graph.output):
        assert port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        assert port.type.tensor_type.shape.dim[0].dim_param == "batch"
    assert onnx.TensorProto.DOUBLE not in {tensor.data_type for tensor in model.graph.initializer}
    assert [file.name for file in tmp_path.iterdir()] == ["policy.onnx"]
    assert str(ROOT).encode() not in path.read_bytes() and sys.prefix.encode() not in path.read_bytes()

    from_file, from_torch = Inferer(path), Inferer(policy)
    assert (from_file.inputs, from_file.outputs) == (from_torch.inputs, from_torch.outputs)
    for inferer in (from_file, from_torch):
        answers = inferer.infer(dict(enumerate(named(*case) for case in cases)))
        for answer, case in zip(answers.values(), cases, strict=True):
            assert answer["action"].dtype == policy.action_space.dtype
            np.testing.assert_allclose(answer["action"], policy.act(*case), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "task", tasks(["ppo flat", "ppo masked", "ppo masked grid", "ppo masked bits"], quick=["ppo masked grid"])
)
def test_sampled_choices_follow_the_policys_distribution(task, tmp_path):
    policy, path, draws = policy_for(task), tmp_path / "policy.onnx", 20_000
    covey.export(policy, path, stochastic=True)
    module, cases = policy._module, situations(policy, 14)
    assert_agreement(policy, path, cases, epsilon=np.zeros(module.noise_size))

    case = max(cases, key=lambda case: 0 if case[1] is None else np.concatenate(case[1], axis=None).sum())
    choices = module.spaces.choices
    every = np.array(list(np.ndindex(*choices.sizes)))
    inputs = {name: torch.tensor(row.repeat(len(every), 0)) for name, row in policy._inputs(*case).items()}
    chances = module.assess(inputs, torch.tensor(every).squeeze(1))[0].exp().detach().numpy()
    assert (chances > 0.02).sum() > 2
    columns = {name: column.repeat(draws, 0) for name, column in columns_of(policy, [case]).items()}
    columns["epsilon"] = np.random.default_rng(0).standard_normal((draws, module.noise_size), np.float32)
    columns["epsilon"][:2] = [[40], [-40]]  # Far beyond where Erf saturates.
    for run in runtimes(path).values():
        indices = (run(columns)[0] - choices.start).reshape(draws, -1).astype(int)
        shares = np.bincount(np.ravel_multi_index(indices.T, choices.sizes), minlength=len(every)) / draws
        assert (np.abs(shares - chances) <= 5 * np.sqrt(chances / draws)).all()


def test_sampled_amounts_follow_the_policys_gaussian_and_reach_their_bounds(tmp_path):
    policy, path = random_policy("ppo", FLAT, UNEVEN), tmp_path / "policy.onnx"
    policy._module.distribution.log_std.data = torch.tensor([0.02, 0.05, 0.03]).log()
    covey.export(policy, path, stochastic=True)
    assert_agreement(policy, path, situations(policy, 7), epsilon=np.zeros(3))

    observation, reach = np.zeros(4, np.float32), (UNEVEN.high - UNEVEN.low) / 2
    normal = np.random.default_rng(0).standard_normal((20_000, 3), np.float32)
    for run in runtimes(path).values():
        actions = run({"observation": np.tile(observation, (20_000, 1)), "epsilon": normal})[0].astype(float)
        np.testing.assert_allclose((actions.mean(0) - policy.act(observation)) / reach, 0, atol=2e-3)
        np.testing.assert_allclose(actions.std(0) / reach, [0.02, 0.05, 0.03], rtol=0.03)
        far = {"observation": np.tile(observation, (2, 1)), "epsilon": np.float32([[-1e3] * 3, [1e3] * 3])}
        assert np.array_equal(run(far)[0], [UNEVEN.low, UNEVEN.high])


class Parity(Counter):
    """Observations near 1,000. It pays well for action 1 late in the episode, and for 0 early."""

    def __init__(self):
        super().__init__(length=6, offset=1_000.0)

    def step(self, action):
        reward = 50.0 * (action == (self.count >= 3))
        observation, _, *rest = super().step(action)
        return observation, reward, *rest


@pytest.mark.parametrize("algorithm", tasks(["ppo", "dqn"], quick=["ppo"]))
def test_the_file_holds_the_runs_normalizers(algorithm, train, tmp_path):
    result = train(algorithm, Parity, steps=4_000, normalize_observations=True, normalize_rewards=True)
    assert result.policy._module.reward_scale() > 10
    covey.export(tmp_path / "run0", tmp_path / "policy.onnx")
    cases = [(np.float32([value]), None) for value in np.linspace(999, 1_006, 14)]
    assert_agreement(result.policy, tmp_path / "policy.onnx", cases)


@pytest.mark.slow
def test_the_command_is_quiet_and_its_file_describes_itself_without_local_paths(tmp_path):
    run, path = FIXTURES / "ppo", tmp_path / "new/policy.onnx"
    process = launch("-m", "covey", "export", run, path, "--stochastic", "--checkpoint", "best")
    assert (finish(process), process.returncode) == (f"Wrote {path}.\n", 0)
    policy, model = covey.load_policy(run, "best"), onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    described = Spaces.from_json(json.loads(metadata["covey.spaces"]))
    assert (described.observation_space, described.action_space) == (
        policy.observation_space,
        policy.action_space,
    )
    assert (metadata["covey.steps"], metadata["covey.weights_sha256"]) == (
        str(policy.steps),
        policy.weights_sha256,
    )
    assert [port.name for port in model.graph.input] == ["observation", "epsilon"]
    for trace in (str(ROOT), sys.prefix, str(tmp_path), ".py"):
        assert trace.encode() not in path.read_bytes()


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_safetensors_file_is_enough_to_load_the_policy(algorithm, tmp_path):
    first, second = str(tmp_path / "first.safetensors"), str(tmp_path / "policy.safetensors")
    assert main(["export", str(FIXTURES / algorithm), first]) == main(["export", first, second]) == 0
    policy, loaded = covey.load_policy(FIXTURES / algorithm), covey.load_policy(second)
    assert loaded.weights_sha256 == policy.weights_sha256
    assert covey.evaluate(loaded, episodes=2).returns == covey.evaluate(policy, episodes=2).returns


def test_a_network_that_had_to_be_named_is_remembered_by_the_file(train, tmp_path):
    result = train("ppo", "CartPole-v1", steps=64, network=lambda shape: tiny_network(shape))
    path = tmp_path / "policy.safetensors"
    with pytest.raises(covey.ConfigError, match="--network"):
        covey.export(tmp_path / "run0", path)
    covey.export(tmp_path / "run0", path, network=tiny_network)
    assert covey.load_policy(path).value(np.ones(4)) == result.policy.value(np.ones(4))


@pytest.mark.parametrize(
    ("network", "kind", "words"),
    [
        ("TwoFaced", covey.CoveyError, "failed its check, and was not written"),
        pytest.param("Branching", covey.ConfigError, "cannot be written as ONNX", marks=pytest.mark.slow),
    ],
)
def test_a_failed_export_leaves_the_old_file_and_prints_nothing(network, kind, words, tmp_path, capfd):
    path = tmp_path / "policy.onnx"
    path.write_bytes(b"the old one")
    with pytest.raises(kind, match=words):
        covey.export(random_policy("ppo", network=f"tests.policies:{network}"), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"the old one"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("task", ["dqn masked", "ppo masked grid", "ppo continuous", "ppo whole amounts"])
@pytest.mark.parametrize("output", ["action", "value"])
def test_the_check_notices_one_wrong_row(task, output):
    graph = PolicyGraph(policy_for(task)._module, stochastic=False)
    require_agreement(graph, graph, np.random.default_rng(0))

    class Wrong:
        def run(self, inputs):
            outputs = graph.run(inputs)
            outputs[output][5:6] += 1
            return outputs

    with pytest.raises(covey.CoveyError, match=f"batch of 7, its {output} differs"):
        require_agreement(Wrong(), graph, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ppo", "policy.pt"], "must end in .onnx or .safetensors"),
        (["nowhere", "policy.onnx"], "nowhere"),
        (["ppo", "policy.safetensors", "--stochastic"], "no effect"),
        (["ppo", "policy.onnx", "--checkpoint", "7"], "448"),
        (["ppo", "policy.onnx", "--stocastic"], "Did you mean '--stochastic'"),
        (["ppo", "folder.safetensors"], "Cannot write"),
        (["ppo", "run/policy.safetensors"], "a run's own file"),
    ],
)
def test_mistakes_are_named_and_write_nothing(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("folder.safetensors", "run"):
        (tmp_path / folder).mkdir()
    (tmp_path / "run/status.json").touch()
    before = set(tmp_path.rglob("*"))
    assert main(["export", str(FIXTURES / arguments[0]), *arguments[1:]]) == 2
    assert words in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


def test_what_cannot_be_exported_is_refused(tmp_path):
    path = tmp_path / "policy.onnx"
    with pytest.raises(covey.ConfigError, match="'action' has discrete values beyond 16,777,216"):
        covey.export(random_policy("dqn", FLAT, spaces.Discrete(3, start=2**24)), path)
    with pytest.raises(covey.ConfigError, match="already loaded"):
        covey.export(random_policy("dqn"), path, checkpoint="best")
    with pytest.raises(covey.ConfigError, match="not a DQN"):
        covey.export(covey.DQN(), path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    for module in ("onnxruntime", "tree"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(covey.ConfigError, match="'onnx' extra"):
        covey.export(FIXTURES / "ppo", tmp_path / "policy.onnx")
    with pytest.raises(covey.ConfigError, match="'onnx' extra"):
        Inferer(b"")
    with pytest.raises(covey.ConfigError, match="'rllib' extra"):
        covey.to_rllib(FIXTURES / "ppo")
    covey.export(FIXTURES / "ppo", tmp_path / "policy.safetensors")


def test_the_manuals_snippets_run(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("ppo", "CartPole-v1", steps=6_000, dir="runs/a")
    *snippets, on_rllib = blocks("docs/export.md", "python")
    names = {}
    for snippet in snippets:
        exec(snippet, names)
    assert len(names["answers"]) == 100 and names["held"].noise == {}
    pytest.importorskip("tree", reason="needs the rllib extra")
    exec(on_rllib, names)
    assert np.mean([episode.get_return() for episode in names["episodes"]]) > 40
