"""Batched simulators as they come: torch's and JAX's arrays, Isaac Lab's shape, rsl_rl's, and gymnax."""

import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import covey
from covey.actors.collect.tensors import TensorBatch, TensorRollout
from covey.actors.envs.backends.tensors import TensorActions
from covey.actors.spaces import Spaces
from covey.cluster.planning.training import plan
from covey.common import references
from covey.common.digests import digest_of
from covey.common.errors import ConfigError, EnvError
from covey.common.seeding import Globals
from covey.extend import Moments, Progress, Updater
from covey.learners.ppo.learner import PPOLearner
from tests.gpu.test_simulators import assert_a_rollout_stays_on_the_device
from tests.helpers import log_of, series, stopped_at
from tests.robots.simulators import DRONES, Counting, Lab

SMALL = {"envs_per_actor": 4, "rollout_steps": 8, "steps": 160}
DQN = {"algorithm": "dqn", "warmup_steps": 32, "batch_size": 16, "n_step": 3}
MEMORY = {"memory": "gru", "memory_size": 8, "feed_previous": True, "sequence_length": 3}


def as_tensor(array):
    return torch.tensor(np.array(array))


def as_jax(array):
    import jax.numpy

    return jax.numpy.asarray(array)


@pytest.mark.parametrize("form", [{}, {"lasts": False}, {"mode": "next"}])
@pytest.mark.parametrize(
    "settings",
    [{"algorithm": "ppo"}, {"algorithm": "ppo", **MEMORY}, DQN, DQN | MEMORY | {"burn_in": 1}],
    ids=["ppo", "ppo-gru", "dqn", "dqn-gru"],
)
def test_steps_on_a_device_teach_what_steps_on_the_host_do(train, settings, form):
    metrics = [
        covey.Metric("height"),
        covey.Metric("time", "action", lambda step: step.observation["time"][0]),
    ]

    def run(convert):
        env = functools.partial(Counting, convert=convert, **form)
        result = train(
            env=env, **settings, **SMALL, metrics=metrics[: 1 + ("memory" in settings)], log_every=1
        )
        tags = ("charts/episodic_return", "charts/episodic_length", "train/height", "train/time")
        return result.weights_sha256, [series(result.dir, tag) for tag in tags]

    assert run(as_tensor) == run(np.array)


def test_jax_arrays_get_jax_actions(train):
    hashes = {
        train("ppo", functools.partial(Counting, convert=one), **SMALL).weights_sha256
        for one in (as_jax, np.array)
    }
    assert len(hashes) == 1


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("time", np.nan, "observation.time is NaN"),
        ("reward", np.inf, "reward is NaN or infinite"),
        ("action_mask", False, "action_mask has no legal action"),
        ("last", 9, "observation.last is outside its space"),
    ],
)
def test_a_bad_value_is_named_with_its_env_and_step(train, name, value, words):
    def spoil(values):
        values[name][2] = value

    with pytest.raises(EnvError, match=f"env 2 of actor 0, at step 7 .*{words}"):
        train(
            "ppo", functools.partial(Counting, convert=as_tensor, spoil=spoil), **SMALL | {"rollout_steps": 7}
        )


def test_a_simulator_that_raises_is_rebuilt_as_on_the_host(train):
    def run(convert):
        raised = []

        def spoil(values):
            if len(raised) < 2:
                raised.append(True)
                raise RuntimeError("the solver diverged")

        env = functools.partial(Counting, convert=convert, spoil=spoil)
        result = train("ppo", env, **SMALL, max_env_error_rate=1)
        return result.weights_sha256, result.steps, covey.status(result.dir)["env_errors"]

    assert run(as_tensor) == run(np.array) and run(as_tensor)[2] == 2


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3], [4, 5]]),
        MultiBinary(3),
        Box(np.float32([0, -np.inf, 2]), np.float32([5, np.inf, np.inf])),
        Box(0, 9, (2,), np.int64),
        Dict(a=Box(-2, 2, ()), b=Tuple([Discrete(2), Box(0, 1, (2, 2))])),
    ],
)
def test_actions_are_decoded_on_a_device_as_on_the_host(space):
    spaces = Spaces(Discrete(2), space)
    actions = spaces.actions.random(None, 50, np.random.default_rng(0))
    actions = actions * 3 if isinstance(space, Box) else actions
    decoded = TensorActions(spaces, torch.device("cpu")).decode(torch.tensor(actions))
    for part, expected in zip(spaces.actions.parts, spaces.actions.decode_parts(actions), strict=True):
        own = functools.reduce(lambda nested, key: nested[key], part.path, decoded).numpy()
        assert own.dtype == expected.dtype and np.array_equal(own, expected)


@pytest.mark.parametrize("memory", [{}, MEMORY])
def test_a_round_needs_no_value_from_the_device(monkeypatch, memory):
    """On `meta` a tensor has none to give."""
    experiment = plan({"algorithm": "ppo", "env": Lab, "envs_per_actor": 8, **memory})
    with Globals(0).active():
        envs = TensorBatch(experiment.recipe, 8, 0, "the test")
        envs.start()
    simulator, meta = envs.envs[0].unwrapped, torch.device("meta")
    simulator.__init__(8, final_obs=True, device="meta")
    policy = experiment.algorithm.policy(experiment.spaces).to(meta)
    steps = envs.room(6, meta)
    grids, extras, _ = envs.play(
        policy, steps, torch.zeros(6, 8, 1, device=meta), policy.initial_memory(8).to(meta)
    )
    assert simulator.steps == steps.taken == 6 and steps._is_sound(slice(0, 6)).is_meta
    assert all(grid.is_meta for grid in (*grids.values(), *extras.values(), *steps.inputs.values()))
    with pytest.raises(NotImplementedError, match="meta"):
        steps.read_back()

    # The flags are all that the update needs on the host.
    ended, never = np.arange(6)[:, None] == np.arange(8), np.zeros((6, 8), bool)
    flags = {"terminated": never, "truncated": ended, "valid": ~never, "continues": never[0]}
    tensors = {"inputs": steps.inputs, "extras": extras, "lasts": steps.lasts(*np.nonzero(ended)), **grids}
    rollout = TensorRollout(reward=np.float32(ended), finals={}, **flags, **tensors)
    monkeypatch.setattr(policy, "reward_scale", lambda: 1.0)  # This and the next are read once a round.
    monkeypatch.setattr(PPOLearner, "_warn_of_spread", lambda self: None)
    algorithm = experiment.algorithm.replace(critic_only=())
    learner = algorithm.learner(updater := Updater(policy, algorithm), np.random.default_rng(0))
    learner.learn([algorithm.adder(experiment.spaces, None).add(rollout)], Progress(0, 0, 100))
    assert updater.updates == algorithm.epochs


def test_a_gpus_statistics_and_digests_need_no_copy_of_the_rollout():
    class Far(torch.Tensor):
        device = torch.device("cuda")

    def digest(action):
        inputs, flags = {"observation": rows.view(4, 5, 3).as_subclass(Far)}, np.zeros((4, 5), bool)
        rollout = TensorRollout(inputs, action.as_subclass(Far), {}, *[flags] * 4, flags[0], {})
        assert sum(array.nbytes for array in rollout.digested()) < rows.nbytes
        return digest_of(rollout.digested())

    rows = torch.randn(20, 3, generator=torch.Generator().manual_seed(0)) * 3 + 100
    there, here = Moments.of_observations(rows.as_subclass(Far)), Moments.of_observations(rows.numpy())
    assert all(np.allclose(one, other, rtol=1e-12) for one, other in zip(there, here, strict=True))
    assert digest(torch.zeros(4, 5)) == digest(torch.zeros(4, 5)) != digest(torch.eye(4, 5))


@pytest.mark.parametrize("memory", [{}, MEMORY])
def test_a_rollout_stays_on_the_device(fresh, monkeypatch, memory):
    assert_a_rollout_stays_on_the_device(fresh, monkeypatch, "cpu", memory)


def test_isaac_labs_shape_is_learned_and_what_it_logs_is_read(train):
    result = train("ppo", Lab, steps=40_000, eval_every=5_000, info_metrics=["log./level"])
    assert series(result.dir, "env/Episode_Reward/error")[-1][1] < 0.5
    assert {value for tag in ("env/level", "train/log./level") for _, value in series(result.dir, tag)} == {3}
    assert not series(result.dir, "env/none")
    assert "The actor does not see the observation's critic" in log_of(result)
    targets = torch.tensor([[0.2, 1], [0.8, 1]])
    assert result.policy.act_batch({"policy": targets})[:, 0] == pytest.approx([0.2, 0.8], abs=0.2)


def test_the_critic_group_can_be_shown_to_the_actor(command):
    line = "train ppo tests.robots.simulators:Lab --critic-only --steps 1 --inline --dir run"
    assert command(line)[0] == 0 and len(covey.load_policy("run")._module.encoders) == 2


def test_naming_one_more_entry_keeps_the_critics_group_hidden(train):
    class Touching(references.load(DRONES)):
        def get_observations(self):
            return super().get_observations() | {"contact": self.mass}

    class Deployed(references.load(DRONES)):
        def get_observations(self):
            return {"policy": super().get_observations()["policy"]}

    policy = train("ppo", Touching, critic_only="contact", steps=1).policy
    assert list(policy._module.encoders.by_name) == ["observation.policy"]
    assert covey.evaluate(policy, Deployed).returns == covey.evaluate(policy, Touching).returns


def test_a_time_limit_that_cannot_apply_is_refused(train):
    for env in (Lab, DRONES):
        with pytest.raises(ConfigError, match="max_episode_steps does not work with a batched simulator"):
            train("ppo", env, env_args={"max_episode_steps": 5})


def test_gymnax_can_lose_its_time_limit_and_be_steered(fresh):
    settings = fresh(
        env_args={"max_episode_steps": -1}, envs_per_actor=1, rollout_steps=250, epochs=1, log_every=1
    )
    with covey.start("ppo", "gymnax:Pendulum-v1", steps=500, **settings) as run:
        for _ in run:
            run.call_envs("set_params", max_steps_in_episode=300)
    assert series(run.dir, "charts/episodic_length") == [(500, 300)]


def rsl_rl_drones(num_envs):
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class Real(references.load(DRONES), VecEnv):
        def get_observations(self):
            return TensorDict(super().get_observations(), [self.num_envs])

    return Real(num_envs)


def older_drones(num_envs):
    """As before rsl_rl 3."""

    class Older(references.load(DRONES)):
        is_stepping = False

        def get_observations(self):
            groups = super().get_observations()
            return groups if self.is_stepping else (groups["policy"], {"observations": groups})

        def step(self, actions):
            self.is_stepping = True
            groups, reward, done, extras = super().step(actions)
            self.is_stepping, extras["episode"] = False, extras.pop("log")
            return groups["policy"], reward, done.long(), extras | {"observations": groups}

    return Older(num_envs)


def oldest_drones(num_envs):
    """As legged_gym's."""

    class Oldest(references.load(DRONES)):
        is_stepping = False

        def get_observations(self):
            return super().get_observations() if self.is_stepping else super().get_observations()["policy"]

        def get_privileged_observations(self):
            return super().get_observations()["critic"]

        def step(self, actions):
            self.is_stepping = True
            groups, *rest = super().step(actions)
            self.is_stepping = False
            return groups["policy"], groups["critic"], *rest

    return Oldest(num_envs)


def test_every_form_of_rsl_rls_interface_gives_the_same(train):
    import tensordict  # noqa: F401

    results = [
        train("ppo", env, **SMALL | {"steps": 1_000})
        for env in (DRONES, rsl_rl_drones, older_drones, oldest_drones)
    ]
    assert len({result.weights_sha256 for result in results}) == 1
    assert all(series(result.dir, "env/power") for result in results)


def test_time_outs_bootstrap_and_falls_do_not():
    experiment = plan({"algorithm": "ppo", "env": DRONES, "envs_per_actor": 3})
    env = experiment.recipe.source.make()
    env.unwrapped.episode_length_buf[1], env.unwrapped.position[2] = 199, 50
    _, _, terminated, truncated, _ = env.step(torch.zeros(3, 3))
    assert (terminated.tolist(), truncated.tolist()) == ([False, False, True], [False, True, False])


def test_many_envs_get_defaults_that_suit_them():
    stored = plan({"algorithm": "ppo", "env": DRONES, "envs_per_actor": 1_000}).stored()
    assert (stored["rollout_steps"], stored["minibatch_size"], stored["steps"]) == (24, 6_000, 4_800_000)
    stored = plan({"algorithm": "ppo", "env": DRONES, "envs_per_actor": "1k", "rollout_steps": "8"}).stored()
    assert (stored["rollout_steps"], stored["minibatch_size"]) == (8, 2_000)
    algorithm = plan({"algorithm": "dqn", "env": Counting, "envs_per_actor": 1_000}).algorithm
    assert algorithm.samples_per_insert * 1_000 / algorithm.batch_size == 8


def test_gymnax_is_learned_from_the_command_line(command):
    assert command("train ppo gymnax:CartPole-v1 --steps 30k --inline --dir run")[0] == 0
    assert covey.evaluate("run").mean_return > 150


@pytest.mark.parametrize(
    "settings",
    [
        {
            "algorithm": "sac",
            "env": "gymnax:Pendulum-v1",
            "hidden": [16],
            "warmup_steps": 64,
            "batch_size": 16,
        },
        pytest.param(DQN | {"env": "gymnax:Breakout-MinAtar"}, marks=pytest.mark.slow),
    ],
)
def test_gymnax_resumes_exactly(train, fresh, settings):
    settings = settings | {"steps": 320, "samples_per_insert": 4, "env_args": {"max_episode_steps": 30}}
    result, whole = covey.resume(stopped_at(150, **fresh(**settings)).dir), train(**settings)
    assert (result.weights_sha256, result.exact) == (whole.weights_sha256, True)
    assert whole.weights_sha256 != train(**settings, seed=1).weights_sha256


def test_gymnax_takes_its_parameters_and_loses_no_step(train):
    arguments = {"chain_length": 4, "n_distractor": 2}
    result = train("ppo", "gymnax:UmbrellaChain-bsuite", env_args=arguments, steps=1)
    assert series(result.dir, "charts/episodic_length") == [(1_024, 4)]
    assert result.policy.observation_space.shape == (5,)
    with pytest.raises(ConfigError, match=r"no argument 'chain_lenght'. Did you mean 'chain_length'"):
        train("ppo", "gymnax:UmbrellaChain-bsuite", env_args={"chain_lenght": 4})
    with pytest.raises(ConfigError, match=r"gymnax has no env 'Cartpole'. Did you mean 'CartPole-v1'"):
        train("ppo", "gymnax:Cartpole")


def test_a_factory_may_give_what_gymnax_makes(train):
    import gymnax

    envs = (lambda: gymnax.make("CartPole-v1"), "gymnax:CartPole-v1")
    assert len({train("ppo", env, **SMALL).weights_sha256 for env in envs}) == 1
