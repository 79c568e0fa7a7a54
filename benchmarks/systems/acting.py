"""One actor without a learner, and a bare loop that steps the same envs with ready-made actions."""

import itertools
import tempfile
import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np

from systems.measuring import Figures, Pace

ENV, ROLLOUT_STEPS, SECONDS = "CartPole-v1", 64, 3
SHAPES = {"act-python": (16, False), "act-native": (64, True)}
"""How many envs, and whether they are one native vector."""


def _pace(rollout: Callable[[], object], envs: int) -> Figures:
    rollout()
    started = time.perf_counter()
    for done in itertools.count(1):
        rollout()
        if (seconds := time.perf_counter() - started) >= SECONDS:
            return {"value": done * envs * ROLLOUT_STEPS / seconds}


def bare_rollout(workload: str, seed: int) -> Callable[[], object]:
    count, native = SHAPES[workload]
    actions = np.random.default_rng(seed).integers(2, size=(ROLLOUT_STEPS, count))
    envs = [gym.make_vec(ENV, count)] if native else [gym.make(ENV) for _ in range(count)]
    for index, env in enumerate(envs):
        env.reset(seed=seed * count + index)

    def step_vector() -> None:
        for row in actions:
            envs[0].step(row)

    def step_each() -> None:
        for row in actions:
            for env, action in zip(envs, row, strict=True):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()

    return step_vector if native else step_each


def our_rollout(workload: str, seed: int) -> Callable[[], object]:
    """The actions are random, as the bare loop's are, but the network runs all the same."""
    import covey
    from covey.actors.collect.envs import collect
    from covey.actors.envs.batch import EnvBatch, EnvRecipe
    from covey.actors.envs.probe import probe
    from covey.actors.envs.source import EnvSource
    from covey.actors.noise import NormalNoise
    from covey.actors.player import Player
    from covey.common.seeding import Globals

    count, native = SHAPES[workload]
    source = EnvSource.find(ENV, {})
    recipe, own = EnvRecipe(source, probe(source).spaces, native), Globals(seed)
    envs = EnvBatch(recipe, count, seed, "the actor")
    envs.reset()
    policy = covey.DQN(hidden=[128, 128], dueling=False).policy(recipe.spaces).eval()
    player, weights = Player(policy, NormalNoise(seed)), policy.get_weights()

    def rollout() -> None:
        with own.active():
            player.set_weights(weights)
            collect(envs, player, np.ones((ROLLOUT_STEPS, count)))
        envs.finished.clear()

    return rollout


SPREAD, SPREAD_ENVS = "mpe2.simple_spread_v4:parallel_env", 6


def bare_agents(workload: str, seed: int) -> Figures:
    from mpe2 import simple_spread_v4

    envs = [simple_spread_v4.parallel_env() for _ in range(SPREAD_ENVS)]
    actions = np.random.default_rng(seed).integers(5, size=(ROLLOUT_STEPS, SPREAD_ENVS, 3))
    for index, env in enumerate(envs):
        env.reset(seed=seed * SPREAD_ENVS + index)

    def step_each() -> None:
        for row in actions:
            for env, own in zip(envs, row, strict=True):
                env.step(dict(zip(env.agents, own, strict=True)))
                if not env.agents:
                    env.reset()

    return _pace(step_each, 3 * SPREAD_ENVS)


def training_agents(workload: str, seed: int) -> Figures:
    """A whole PPO run on Ray with the defaults, and not only its actor."""
    import covey

    pace = Pace()
    with tempfile.TemporaryDirectory() as folder:
        watch = [lambda report: pace.mark(report.steps, int(report.metrics.get("charts/updates", 0)))]
        covey.train(
            "ppo",
            SPREAD,
            preset="off",
            layer_norm=False,
            steps=40_000,
            seed=seed,
            dir=folder,
            observers=watch,
        )
    return {"value": pace.figures()["value"]}


def bare(workload: str, seed: int) -> Figures:
    return _pace(bare_rollout(workload, seed), SHAPES[workload][0])


def ours(workload: str, seed: int) -> Figures:
    return _pace(our_rollout(workload, seed), SHAPES[workload][0])
