"""An env that exists only once. It is lent to whoever would make one, and closed at the end."""

import functools
import importlib
import weakref
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper

from covey.actors.envs.adapters.simulators import SimulatorEnv
from covey.actors.envs.agents.zoo import is_game, is_turn_based


class Instance:
    """A source's place for it. With `is_single` None, the first env that is made decides."""

    def __init__(self, is_single: bool | None = None) -> None:
        self._is_single = is_single
        self.lent: Any = None
        self._closer: weakref.finalize[Any, Any] | None = None

    def offer(self, env: Any, is_users: bool = False) -> Any:
        """What to use in the place of this new env. One that the user has built is left open."""
        if not (isinstance(env, SimulatorEnv) if self._is_single is None else self._is_single):
            return env
        if not is_users:
            self._closer = weakref.finalize(self, env.close)
        elif isinstance(env, SimulatorEnv):
            env.is_used = hasattr(env.env, "episode_length_buf") and bool(env.env.episode_length_buf.any())
        if is_game(env):
            self.lent = _lent_game(is_turn_based(env))(env)
        else:
            self.lent = _LentVector(env) if isinstance(env, VectorEnv) else _LentEnv(env)
        return self.lent

    def close(self) -> None:
        if self._closer:
            self._closer()

    def __reduce__(self) -> tuple[Any, ...]:
        return Instance, (self._is_single,)


class _LentEnv(gym.Wrapper[Any, Any, Any, Any]):
    def close(self) -> None:
        """Its `Instance` does."""


class _LentVector(VectorWrapper):
    """A reset that repeats the last one is left out, since a simulator may bear only one."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        self._opening: tuple[Any, Any] | None = None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if options or self._opening is None or self._opening[0] != seed:
            self._opening = seed, self.env.reset(seed=seed, options=options)
        return self._opening[1]

    def step(self, actions: Any) -> Any:
        self._opening = None
        return self.env.step(actions)

    def close(self, **_: Any) -> None:
        """Its `Instance` does."""


@functools.cache
def _lent_game(is_in_turns: bool) -> Any:
    wrappers = importlib.import_module("pettingzoo.utils.wrappers")
    base = wrappers.BaseWrapper if is_in_turns else wrappers.BaseParallelWrapper
    return type("LentGame", (base,), {"close": _LentEnv.close})
