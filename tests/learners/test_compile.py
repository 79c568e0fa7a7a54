import copy
import logging
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import covey
from covey.cluster.planning.training import plan
from covey.extend import Spaces, Updater
from covey.learners.update import transfer
from covey.learners.update.compiling import graphs, span
from covey.learners.update.compiling.compiled import MAX_GRAPHS
from covey.learners.update.stages import Adam, reduce
from tests.helpers import FULL, ROOT, WAREHOUSE, finish, launch, log_of, own_environment, stopped_at

SLOW = pytest.mark.slow
SPACES = Spaces(Box(-1, 1, (3,)), Discrete(3))
INPUTS = {"observation": torch.linspace(-1, 1, 24).reshape(8, 3)}


def weights_of(result):
    return result.policy._file.weights


@pytest.fixture
def interpreted(monkeypatch):
    """Runs traces as they are, for tests of what is traced, which need not wait for the C++ compiler."""
    monkeypatch.setattr(graphs, "compile_graph", lambda module, *_: module)


def updaters(settings=None):
    settings = settings or covey.DQN(learning_rate=0.01)
    for compile in (False, True):
        torch.manual_seed(0)
        yield Updater(settings.policy(SPACES), settings, compile=compile)


class Pull:
    def __init__(self, policy):
        self.policy, self.goal, self.anchor, self.rounds = policy, 3.0, torch.zeros(8), 0

    def loss(self, inputs):
        values = self.policy.value(inputs)
        return (values - self.goal - self.anchor[: len(values)]).square().mean(), {"values": values}


def assert_agree(change, settings=None):
    """Eager and compiled, with `change` made to the loss before each round."""
    results = []
    for updater in updaters(settings):
        pull = Pull(updater.policy)
        for round_ in range(MAX_GRAPHS + 2):
            updater.step(pull.loss, change(pull, round_) or INPUTS)
            updater.finish_round()
        results.append(updater.policy.get_weights())
    for name, tensor in results[0].items():
        assert results[1][name] == pytest.approx(tensor, abs=1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
@pytest.mark.parametrize("limit", [0, 0.1])
def test_plain_adam_is_the_fused_one_and_skips_the_same_gradients(optimizer, limit):
    settings = covey.DQN(optimizer=optimizer, weight_decay=0.1, max_grad_norm=limit)
    fused, plain = (Adam.of(torch.linspace(-1, 1, 50)) for _ in range(2))
    gradients = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    gradients[2, 7], gradients[4, 0] = np.nan, np.inf
    for gradient in gradients:
        fused.apply(reduce([gradient.clone()], settings), 0.01, settings)
        plain.apply_plainly(reduce([gradient / 2, gradient / 2], settings), torch.tensor(0.01), settings)
    assert plain.step == 4
    torch.testing.assert_close(plain, fused)


def test_a_tensor_that_the_loss_closes_over_stays_alive_and_a_counter_does_no_harm(interpreted, caplog):
    def change(pull, round_):
        pull.anchor.fill_(-2 * round_)
        pull.rounds += 1

    assert_agree(change)
    assert "cannot be compiled" not in caplog.text


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda pull, round_: setattr(pull, "goal", 3.0 - 2 * round_), "has changed (goal)"),
        (lambda pull, round_: setattr(pull, "anchor", pull.anchor - 2), "has changed (anchor)"),
        (lambda pull, round_: {"observation": INPUTS["observation"][round_:]}, "arguments keep changing"),
    ],
)
def test_a_loss_that_is_no_fixed_graph_is_named_once_and_goes_on_eagerly(interpreted, caplog, change, reason):
    assert_agree(change)
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert reason in warning


def in_numpy(pull, inputs):
    return (
        pull.policy.value(inputs) - torch.tensor(inputs["observation"].numpy().sum(1))
    ).square().mean(), {}


def scaled(factor, pull, inputs):
    return factor * pull.loss(inputs)[0], {}


def against_a_copy(pull, round_):
    pull.target = copy.deepcopy(pull.policy)
    return lambda inputs: (
        (pull.policy.value(inputs) - pull.target.value(inputs).detach() - 1).square().mean(),
        {},
    )


def annealed_in_a_dict(pull, round_):
    pull.schedule = {"factor": (-2.0) ** round_}
    return lambda inputs: scaled(pull.schedule["factor"], pull, inputs)


@pytest.mark.parametrize(
    "loss_of",
    [
        pytest.param(lambda pull, round_: partial(scaled, (-1) ** round_, pull), id="two partials"),
        pytest.param(lambda pull, round_: partial(in_numpy, pull), id="numpy"),
        pytest.param(
            lambda pull, round_: (
                lambda inputs: scaled(np.random.choice([-1.0, 1.0], 1)[0].item(), pull, inputs)
            ),
            id="draws",
        ),
        against_a_copy,
        annealed_in_a_dict,
    ],
)
def test_nothing_that_a_loss_takes_from_python_goes_stale(interpreted, loss_of):
    results = []
    for updater in updaters():
        pull = Pull(updater.policy)
        for round_ in range(4):
            np.random.seed(round_)
            updater.step(loss_of(pull, round_), {"observation": INPUTS["observation"] * (-1) ** round_})
            updater.finish_round()
        results.append(updater.policy.get_weights())
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


def test_a_resume_that_cannot_compile_again_is_not_exact(interpreted, fresh, monkeypatch):
    folder = stopped_at(300, **fresh(**FULL["ppo"], steps=1_000, compile=True)).dir
    monkeypatch.setattr(graphs, "compile_graph", None)
    assert not covey.resume(folder).exact


@SLOW
def test_compiled_threads_do_not_race(train):
    def network(shape):
        class Looks(nn.Embedding):
            def forward(self, values):
                return super().forward((values.repeat(1, 64) > 0).long()).mean(1)

        return Looks(2, 64)

    settings = {"network": network, "learner_threads": 2, "compile": True, "steps": 2_000}
    results = [train("ppo", "CartPole-v1", **settings) for _ in range(2)]
    assert results[0].weights_sha256 == results[1].weights_sha256
    assert "Compiled the update" in log_of(results[0])


def test_a_loss_with_its_own_reference_to_a_parameter_keeps_its_gradient(interpreted, caplog):
    _, updater = updaters()
    bias = updater.policy.head.bias
    before = bias.sum().item()
    updater.step(lambda inputs: (bias.sum() + 0 * updater.policy.value(inputs).sum(), {}), INPUTS)
    assert bias.sum().item() == pytest.approx(before - 0.04, abs=1e-4)
    assert "own reference" in caplog.text


def branching(shape):
    class Branching(nn.Linear):
        def forward(self, values):
            return super().forward(values) * (2 if values.sum() > 0 else 1)

    return Branching(shape[0], 8)


def with_modes(shape):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8))


def test_a_network_that_cannot_be_traced_trains_eagerly(train):
    settings = {**FULL["ppo"], "network": branching, "steps": 500}
    result = train(**settings, compile=True)
    assert log_of(result).count("cannot be compiled") == 1
    assert result.weights_sha256 == train(**settings).weights_sha256


class Counting(nn.Linear):
    def __init__(self, shape):
        super().__init__(shape[0], 8)
        self.calls = 0

    def forward(self, values):
        self.calls += 1
        return super().forward(values) * (self.calls < 1_000)


class Drawing(nn.Linear):
    def __init__(self, shape):
        super().__init__(shape[0], 8)
        self.generator = np.random.default_rng(0)

    def forward(self, values):
        return super().forward(values) + self.generator.normal()


@pytest.mark.parametrize(
    ("network", "reason"), [(Counting, ".calls"), (Drawing, "something else in each pass")]
)
def test_a_network_with_state_in_python_trains_eagerly(interpreted, train, network, reason):
    assert reason in log_of(train("ppo", "CartPole-v1", network=network, steps=1, epochs=1, compile=True))


class DrawingCell(Drawing):
    def __init__(self, inputs, size):
        super().__init__([inputs])

    def forward(self, values, state):
        return super().forward(values) + state


def test_a_cell_with_state_in_python_trains_eagerly(interpreted, train):
    small = {"memory_size": 8, "sequence_length": 2, "rollout_steps": 2, "steps": 1, "epochs": 1}
    result = train("ppo", "CartPole-v1", memory=DrawingCell, compile=True, **small)
    assert "something else in each pass" in log_of(result)


class Tuned(covey.PPO):
    clip: float = 0.1


class OwnLearner(covey.PPO):
    def learner(self, updater, generator):
        return super().learner(updater, generator)


class OwnLearnerThatCompiles(OwnLearner):
    def repays_compiling(self, steps):
        return True


@pytest.mark.parametrize(
    ("algorithm", "settings", "compiles"),
    [
        ("ppo", {}, False),
        ("dqn", {}, False),
        ("ppo", {"steps": 10**7}, True),
        ("dqn", {"steps": 10**7}, True),
        ("dqn", {"steps": 10**7, "samples_per_insert": 0.1}, False),
        ("ppo", {"steps": 10**7, "compile": False}, False),
        ("ppo", {"steps": 10, "compile": True}, True),
        (Tuned, {"steps": 10**7}, True),
        (OwnLearner, {"steps": 10**7}, False),
        (OwnLearnerThatCompiles, {"steps": 10}, True),
    ],
)
def test_a_run_compiles_if_its_updates_repay_that(algorithm, settings, compiles):
    assert plan({"algorithm": algorithm, "env": "CartPole-v1", **settings}).stored()["compile"] is compiles


def test_the_choice_is_shown_and_a_larger_budget_does_not_change_it(interpreted, train, fresh, capsys):
    long = stopped_at(1, **fresh(**FULL["ppo"], steps=10**8, progress=True))
    assert "Compiled the update" in log_of(long)
    assert "The update is compiled" in capsys.readouterr().out
    short = train(**FULL["ppo"], steps=200)
    longer = covey.resume(short.dir, steps=10**8, observers=[lambda report: "enough"])
    assert longer.steps > short.steps
    assert "Compiled" not in log_of(longer)


@pytest.mark.parametrize("compile", [False, True])
def test_a_span_of_updates_is_those_updates_one_by_one(interpreted, monkeypatch, compile):
    monkeypatch.setattr(span, "MAX_UPDATES", 3)  # Seven updates then go in pieces.
    stacked = {"observation": torch.randn(7, 8, 3, generator=torch.Generator().manual_seed(0))}
    goal, results = torch.arange(8.0), []
    for is_span in (False, True):
        updater = list(updaters())[compile]

        def loss(inputs, goal, policy=updater.policy):
            values = policy.value(inputs)
            return (values - goal).square().mean(), {"values": values, "losses/mean": values.mean()}

        if is_span:
            values = updater.steps(loss, stacked, shared=[goal])["values"]
        else:
            rows = [updater.step(loss, {"observation": row}, goal) for row in stacked["observation"]]
            values = torch.stack([row["values"] for row in rows])
        results.append(
            (values.numpy(), updater.finish_round(), updater.updates, updater.policy.get_weights())
        )
    np.testing.assert_equal(*results)
    assert updater.updates == 7


def test_a_span_of_uneven_stacks_is_refused():
    updater, _ = updaters()
    with pytest.raises(covey.ConfigError, match="shared="):
        updater.steps(Pull(updater.policy).loss, INPUTS, torch.zeros(3))


@pytest.mark.parametrize("has_onednn", [True, False])
def test_large_products_go_through_onednn_if_there_is_one_and_give_the_same_gradients(
    monkeypatch, has_onednn
):
    if has_onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512" if has_onednn else "AVX2")
    generator = torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(shape, generator=generator) for shape in ((150, 130), (250, 130), (250,), (3, 250))
    ]

    def gradients(*given):
        rows, weight, bias, head = leaves = [tensor.detach().requires_grad_() for tensor in given]
        output = torch.nn.functional.linear(rows, weight, bias) @ head.t()
        return list(torch.autograd.grad(output.square().mean(), leaves))

    module = graphs.trace(gradients, [], tensors).module
    assert module.code.count("covey.mm") == 3 * has_onednn
    assert module.code.count("aten.clone") == has_onednn  # The weight's gradient has a transposed left side.
    torch.testing.assert_close(module(*tensors), gradients(*tensors), rtol=1e-4, atol=1e-3)
    doubles = [tensor.double() for tensor in tensors]
    assert "covey.mm" not in graphs.trace(gradients, [], doubles).module.code


def test_prefetching_keeps_the_order_and_passes_errors_on():
    results = transfer.prefetch(lambda item: 12 // item, [1, 2, 3, 4, 0])
    assert [next(results) for _ in range(4)] == [12, 6, 4, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_cache_that_cannot_be_made_is_named(train, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{__file__}/cache")
    result = train("ppo", "CartPole-v1", steps=1, rollout_steps=2, epochs=1, compile=True)
    assert "goes on eagerly: TORCHINDUCTOR_CACHE_DIR cannot be made" in log_of(result)


def test_without_a_compiler_it_says_so_and_trains_eagerly(tmp_path):
    command = ("-m", "covey", "train", "ppo", "CartPole-v1", "--steps", "1", "--inline", "--compile")
    process = launch(*command, cwd=tmp_path, env=own_environment() | {"CXX": str(tmp_path / "no-g++")})
    output = finish(process)
    assert process.returncode == 0
    assert "cannot be compiled, so training goes on eagerly: No working C++ compiler" in output


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(FULL["dqn"], id="dqn"),
        pytest.param(FULL["ppo"] | {"anneal_clip_to": 0.1}, id="ppo", marks=SLOW),
        pytest.param(
            FULL["ppo"]
            | {"env": "Pendulum-v1", "entropy_weight": 0.01, "initial_std": 1, "noise_exponent": 0},
            id="box",
            marks=SLOW,
        ),
        pytest.param(FULL["dqn"] | {"env": WAREHOUSE}, id="nested", marks=SLOW),
        pytest.param(FULL["ppo"] | {"network": with_modes}, id="modes", marks=SLOW),
        pytest.param(
            {
                "algorithm": f"{ROOT}/examples/reinforce.py:Reinforce",
                "env": "CartPole-v1",
                "rollout_steps": 8,
            },
            id="own",
            marks=SLOW,
        ),
    ],
)
def test_a_compiled_run_agrees_with_an_eager_one_and_resumes_exactly(train, fresh, settings):
    settings = {**settings, "steps": 1_000}
    whole = train(**settings, compile=True)
    assert log_of(whole).count("Compiled the update") == 1  # Whatever the schedules do.
    assert "cannot be compiled" not in log_of(whole)
    for name, tensor in weights_of(train(**settings)).items():
        assert weights_of(whole)[name] == pytest.approx(tensor, abs=2e-4), name
    resumed = covey.resume(stopped_at(600, **fresh(**settings, compile=True)).dir)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)


@SLOW
def test_compiled_on_ray_is_compiled_inline(shared_ray, train):
    settings = {**FULL["dqn"], "steps": 1_000, "compile": True}
    assert train(**settings, inline=False).weights_sha256 == train(**settings).weights_sha256
