"""`learners` cuts each minibatch into parts. The sum is the whole's gradient, wherever the parts run."""

import ipaddress
import os
import signal

import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import covey
from covey.cluster.hosting.resources import Demand, with_fitting_learners
from covey.cluster.planning.training import plan
from covey.extend import Cut, Spaces, Updater
from covey.learners.update.parts import Parts
from tests.helpers import FULL, ROOT, alive, log_of, reports_of, status_once, stopped_at, wait_until

SLOW = pytest.mark.slow
SMALL = {"preset": "off", "hidden": [16], "envs_per_actor": 4, "rollout_steps": 16, "seed": 1, "steps": 384}
REPLAY = {"warmup_steps": 128, "batch_size": 32, "samples_per_insert": 2, "prioritized": True}
MEMORY = {"memory": "gru", "memory_size": 8, "sequence_length": 4}
SHORT_MEMORY = MEMORY | {"burn_in": 2, "wrappers": ["TimeLimit(10)"]}
PPO = SMALL | {"algorithm": "ppo", "env": "CartPole-v1", "epochs": 2, "minibatch_size": 32}
DQN = SMALL | REPLAY | {"algorithm": "dqn", "env": "CartPole-v1"}
OWN_DQN = {name: value for name, value in DQN.items() if name != "hidden"}
SAC = SMALL | REPLAY | {"algorithm": "sac", "env": "Pendulum-v1"}
RUNS = {
    "ppo": PPO,
    "ppo with memory": PPO | MEMORY,
    "dqn": DQN,
    "dqn with memory and quantiles": DQN | MEMORY | {"burn_in": 2, "quantiles": 4},
    # Batch norm goes by each part's own rows, so the categorical critic is without hidden layers here.
    "sac": SAC | {"categorical": False},
    "categorical sac": SAC | {"hidden": []},
    "sac with memory": SAC | SHORT_MEMORY | {"categorical": False},
    "categorical sac with memory": SAC | SHORT_MEMORY | {"hidden": []},
    "a loss that sums": SMALL
    | {"algorithm": f"{ROOT}/examples/reinforce.py:Reinforce", "env": "CartPole-v1"},
    "losses that average": SMALL | {"algorithm": f"{ROOT}/examples/td3.py:TD3", "env": "Pendulum-v1"},
}


def losses_of(result):
    return [{tag: row[tag] for tag in row if tag.startswith("losses/")} for row in reports_of(result.dir)]


@pytest.mark.parametrize("name", [name for name in RUNS if name != "losses that average"])  # It draws noise.
def test_uneven_parts_learn_what_the_whole_does(train, name):
    whole, cut = (train(**RUNS[name], learners=count, log_every=1) for count in (1, 3))
    assert cut.updates == whole.updates > 0 and "Every learner computes all" not in log_of(cut)
    assert cut.weights_sha256 != whole.weights_sha256
    for key, tensor in whole.policy._file.weights.items():
        np.testing.assert_allclose(cut.policy._file.weights[key], tensor, rtol=1e-4, atol=1e-4, err_msg=key)
    for ours, theirs in zip(losses_of(cut), losses_of(whole), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


def stepped(learners, loss, rows=10, **options):
    settings = covey.DQN(hidden=[8])
    torch.manual_seed(0)
    policy = settings.policy(Spaces(Box(-1, 1, (3,)), Discrete(3)))
    updater = Updater(policy, settings, parts=Parts(learners, None) if learners > 1 else None)
    for batch in torch.randn(3, rows, 3):
        outputs = updater.step(lambda seen: loss(policy.value({"observation": seen})), batch, **options)
    return outputs, policy.get_weights()


def assert_alike(one, other):
    torch.testing.assert_close(one[0], other[0])
    for key, tensor in one[1].items():
        np.testing.assert_allclose(other[1][key], tensor, atol=1e-6)


@pytest.mark.parametrize("rows", [1, 3, 10])
@pytest.mark.parametrize("total", [torch.sum, torch.mean])
def test_each_output_is_joined_in_its_own_way(total, rows, caplog):
    def loss(values):
        return total(values.square()), {"sum": values.sum(), "mean": values.mean(), "rows": values}

    assert_alike(stepped(1, loss, rows), stepped(4, loss, rows))
    assert not caplog.text


def test_each_part_draws_its_own_noise():
    def loss(values):
        noise = torch.randn_like(values)
        return (values + noise).square().mean(), {"noise": noise}

    assert len(stepped(4, loss, rows=8)[0]["noise"].unique()) == 8


def test_a_loss_that_needs_all_its_rows_stays_whole(caplog):
    def loss(values):
        return (values - values.mean()).square().mean(), {}

    np.testing.assert_equal(stepped(1, loss)[1], stepped(4, loss)[1])
    assert caplog.text.count("Every learner computes all") == 1


def test_a_cut_of_ones_own_is_not_tried():
    sizes = []

    def loss(values):
        sizes.append(len(values))
        return values.square().sum(), {"rows": values}

    assert_alike(stepped(4, loss, cut=Cut(len, lambda span, seen: (seen[span],))), stepped(1, loss))
    assert sizes == [2, 3, 2, 3] * 3 + [10] * 3


@SLOW
def test_compiled_parts_agree_with_eager_ones(train):
    eager, compiled = (train(**SAC, learners=2, compile=compile) for compile in (False, True))
    assert "Compiled the update" in log_of(compiled) and "cannot be compiled" not in log_of(compiled)
    for key, tensor in eager.policy._file.weights.items():
        np.testing.assert_allclose(
            compiled.policy._file.weights[key], tensor, rtol=1e-4, atol=1e-4, err_msg=key
        )


def with_modes(shape):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8))


def test_batch_norm_gets_no_part_of_one_row(train):
    assert train(
        **FULL["dqn"] | {"network": with_modes, "batch_size": 5, "learners": 4, "steps": 600}
    ).updates


@pytest.mark.parametrize("name", ["sac with memory", "losses that average"])
def test_a_resume_is_exact(train, fresh, name):
    settings = RUNS[name] | {"learners": 2}
    resumed = covey.resume(stopped_at(256, **fresh(**settings)).dir)
    assert (resumed.weights_sha256, resumed.exact) == (train(**settings).weights_sha256, True)
    assert resumed.updates and "Every learner computes all" not in log_of(resumed)


def test_no_default_depends_on_the_cores(monkeypatch):
    def stored(cores):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        monkeypatch.setattr(os, "cpu_count", lambda: cores)
        return plan({"algorithm": "ppo", "env": "CartPole-v1", "hidden": [1_024]}).stored()

    assert stored(1) == stored(64)


@pytest.mark.parametrize(("gpus", "cpus", "expected"), [(8, 9, 4), (3, 9, 3), (8, 4, 2), (0, 9, 1)])
def test_learners_take_the_room_that_the_actors_leave(gpus, cpus, expected):
    wanted = [Demand("actor", 2, {"CPU": 1}), Demand("learner", 4, {"CPU": 1, "GPU": 1})]
    assert with_fitting_learners(wanted, [{"CPU": cpus, "GPU": gpus}])[-1].count == expected


def learners_of(folder):
    workers = status_once(folder, lambda status: status["workers"])["workers"]
    return [psutil.Process(worker["pid"]) for worker in workers if worker["role"] == "learner"]


@SLOW
def test_a_killed_learner_is_recovered_to_the_inline_bits(shared_ray, train, fresh):
    settings = FULL["dqn"] | {
        "actors": 1,
        "shards": 1,
        "learners": 4,
        "steps": 1_000,
        "checkpoint_every": 300,
    }
    with covey.start(**fresh(**settings, inline=False, learner_processes=3)) as run:
        learners = learners_of(run.dir)
        listening = [
            one for learner in learners for one in learner.net_connections() if one.status == "LISTEN"
        ]
        for round_, _ in enumerate(run):
            if round_ == 10:
                learners[1].send_signal(signal.SIGKILL)
    assert len(learners) == 3 and (run.result.recoveries, run.result.exact) == (1, True)
    assert run.result.weights_sha256 == train(**settings).weights_sha256
    addresses = {ipaddress.ip_address(one.laddr.ip.removeprefix("::ffff:")) for one in listening}
    assert addresses and all(address.is_loopback for address in addresses)
    wait_until(lambda: not alive(learners))


@SLOW
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(RUNS["ppo with memory"], id="ppo"),
        pytest.param(SAC | {"compile": True}, id="compiled sac"),
        pytest.param(OWN_DQN | {"network": with_modes}, id="dqn with dropout and batch norm"),
        pytest.param(RUNS["losses that average"], id="td3"),
    ],
)
def test_one_hash_inline_and_as_a_run_moves_over_processes(shared_ray, train, fresh, settings):
    settings = settings | {"learners": 4, "steps": 512}
    folder = stopped_at(256, **fresh(**settings, inline=False, learner_processes=4)).dir
    stopped_at(384, dir=folder, resume=True, learner_processes=2)
    resumed = covey.resume(folder, learner_processes=1)
    assert (resumed.weights_sha256, resumed.exact) == (train(**settings).weights_sha256, True)
    assert "cannot be compiled" not in log_of(resumed)


class FailsInOnePart(nn.Linear):
    def __init__(self, shape):
        super().__init__(shape[0], 8)

    def forward(self, values):
        if len(values) == 17:
            raise ArithmeticError("in the second part")
        return super().forward(values)


@SLOW
def test_an_error_in_one_part_is_that_error(shared_ray, train):
    with pytest.raises(ArithmeticError, match="in the second part"):
        train(**OWN_DQN | {"batch_size": 33}, network=FailsInOnePart, learners=2, inline=False)


@SLOW
def test_the_async_schedule_and_steering_reach_every_learner(shared_ray, fresh):
    with covey.start(**fresh(**DQN | {"steps": 1_000}, learners=2, inline=False)) as run:
        for round_, _ in enumerate(run):
            if round_ == 4:
                run.change_settings(learning_rate=0.01, max_grad_norm=0.1)
    assert run.result.exact
    result = covey.resume(run.dir, schedule="async", steps=2_000)
    assert result.updates > run.result.updates and "alike" not in log_of(result)
