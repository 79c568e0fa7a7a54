"""Isaac Lab's envs and rsl_rl's `VecEnv` as Gymnasium vector envs. Their tensors stay where they are."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from covey.common.errors import ConfigError

CRITIC_GROUPS = ("critic", "privileged", "privileged_state")
"""Isaac Lab's name for what only a critic may see, that of rsl_rl, and that of MuJoCo Playground."""


class SimulatorEnv(VectorEnv[Any, Any, Any]):
    """It resets within the step."""

    is_used = False
    """Whether it may be in mid-episode."""

    def __init__(self, env: Any, count: int, observed: gym.Space[Any], actions: gym.Space[Any]) -> None:
        self.env, self.num_envs = env, count
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = observed, actions

    # A batch of image bounds would be as large as the images, and only vector wrappers ask for it.
    observation_space = property(lambda self: batch_space(self.single_observation_space, self.num_envs))
    action_space = property(lambda self: batch_space(self.single_action_space, self.num_envs))

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def close_extras(self, **_: Any) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def __del__(self) -> None:
        """The simulator may be the user's, who goes on with it."""


class IsaacLabEnv(SimulatorEnv):
    def __init__(self, env: Any) -> None:
        core = env.unwrapped
        super().__init__(env, core.num_envs, core.single_observation_space, core.single_action_space)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)


class RslRlEnv(SimulatorEnv):
    """The interface has no reset. A new simulator stands at the start of its episodes, and is left so."""

    def __init__(self, env: Any) -> None:
        groups, _ = _observe(env)
        unbounded = spaces.Box(-np.inf, np.inf, (env.num_actions,))
        super().__init__(env, env.num_envs, _space_of(groups), getattr(env, "single_action_space", unbounded))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if self.is_used:
            self._end_episodes()
        self.is_used = False
        return _observe(self.env)

    def _end_episodes(self) -> None:
        env = self.env
        if hasattr(env, "reset"):
            env.reset()
            return
        env.episode_length_buf = env.episode_length_buf * 0 + env.max_episode_length
        idle = env.episode_length_buf.new_zeros(self.num_envs, env.num_actions).float()
        if not env.step(idle)[-2].all():
            raise ConfigError(
                f"{type(env).__name__} is in mid-episode, and goes on past its max_episode_length. Give it a "
                "reset() that begins new episodes."
            )

    def step(self, actions: Any) -> Any:
        import torch

        self.is_used = True
        observation, *privileged, reward, done, extras = self.env.step(actions)
        ended, info = torch.as_tensor(done).reshape(-1).bool(), dict(extras)
        time_outs = info.get("time_outs")
        is_cut = ended & (False if time_outs is None else torch.as_tensor(time_outs).reshape(-1).bool())
        if info.get("final_obs") is not None:
            info["final_obs"] = _groups(info["final_obs"], {})
        if "episode" in info:  # Its older name.
            info.setdefault("log", info["episode"])
        return _groups(observation, extras, *privileged), reward.reshape(-1), ended & ~is_cut, is_cut, info


def _observe(env: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    given = env.get_observations()
    observation, extras = given if isinstance(given, tuple) else (given, getattr(env, "extras", {}))
    privileged = env.get_privileged_observations() if hasattr(env, "get_privileged_observations") else None
    return _groups(observation, extras, privileged), dict(extras)


def _groups(observation: Any, extras: Mapping[str, Any], privileged: Any = None) -> dict[str, Any]:
    """Before rsl_rl 3, an observation was the policy's group. The others came with the extras, or apart."""
    if not isinstance(observation, Mapping):
        apart = {} if privileged is None else {"critic": privileged}
        return {**extras.get("observations", {}), **apart, "policy": observation}
    return {key: _groups(one, {}) if isinstance(one, Mapping) else one for key, one in observation.items()}


def _space_of(batch: Any) -> gym.Space[Any]:
    if isinstance(batch, Mapping):
        return spaces.Dict({key: _space_of(one) for key, one in batch.items()})
    shape = tuple(batch.shape[1:])
    if str(batch.dtype) == "torch.uint8":
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape)


def simulator_kind(env: Any) -> type[IsaacLabEnv] | type[RslRlEnv] | None:
    if isinstance(env, VectorEnv | type):
        return None
    if all(hasattr(env, name) for name in ("get_observations", "step", "num_envs", "num_actions")):
        return RslRlEnv
    return (
        IsaacLabEnv if isinstance(env, gym.Env) and getattr(env.unwrapped, "is_vector_env", False) else None
    )


def critic_groups(env: Any) -> tuple[str, ...]:
    """The keys that its library keeps from the actor."""
    core, keys = env, getattr(getattr(env, "single_observation_space", None), "spaces", ())
    while isinstance(core, gym.vector.VectorWrapper):
        core = core.env
    is_grouped = isinstance(core, SimulatorEnv) and isinstance(keys, dict) and len(keys) > 1
    return tuple(key for key in CRITIC_GROUPS if is_grouped and key in keys)
