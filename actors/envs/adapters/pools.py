"""EnvPool, which takes a seed only when it is made, as a Gymnasium vector env that `reset` can seed."""

import importlib
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from covey.common.errors import ConfigError, suggest


@dataclass(frozen=True)
class PoolMaker:
    """Makes the task that `envpool:ID` names."""

    task: str

    @classmethod
    def find(cls, task: str) -> "PoolMaker":
        tasks = importlib.import_module("envpool").list_all_envs()
        if task not in tasks:
            raise ConfigError(f"EnvPool has no task '{task}'.{suggest(task, tasks)}")
        return cls(task)

    @property
    def __name__(self) -> str:
        return self.task

    def __call__(self, num_envs: int, **args: Any) -> Any:
        return importlib.import_module("envpool").make_gymnasium(self.task, num_envs=num_envs, **args)


def with_seeded_pool(env: Any) -> Any:
    """The same env, unless there is a pool at its core."""
    if isinstance(env, VectorWrapper):
        env.env = with_seeded_pool(env.env)
    is_pool = isinstance(env, VectorEnv) and any(
        base.__name__ == "EnvPoolMixin" for base in type(env).__mro__
    )
    return SeededPool(env) if is_pool else env


class SeededPool(VectorEnv[Any, Any, Any]):
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        if pool.is_async or pool.config.get("max_num_players", 1) > 1:
            raise ConfigError(
                "Covey steps all envs of an EnvPool together, with one player each. Leave out batch_size and "
                "max_num_players, and add actors for more speed."
            )
        self.num_envs, self.render_mode = len(pool), pool.render_mode
        self.metadata = {**pool.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        self.observation_space = batch_space(pool.observation_space, self.num_envs)
        self.action_space = batch_space(pool.action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            old, config = self._pool, self._pool.spec.config
            seeds: dict[str, Any] = {"seed": seed} | (
                {"env_seed": []} if "env_seed" in config._fields else {}
            )
            self._pool = type(old)(type(old.spec)(config._replace(**seeds)))
            old.close()
        return self._pool.reset(options=options)

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def close_extras(self, **_: Any) -> None:
        self._pool.close()
