"""Recognizing PettingZoo's envs and ids. Nothing here imports it for an env that is not its own."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from gymnasium.envs.registration import load_env_creator

from covey.common.errors import ConfigError, require_extra

_FAMILIES = ("classic", "butterfly", "sisl", "atari", "mpe")


def is_game(env: Any) -> bool:
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.AECEnv | zoo.ParallelEnv)


def is_turn_based(game: Any) -> bool:
    return isinstance(game, sys.modules["pettingzoo"].AECEnv)


def without_checks(game: Any) -> Any:
    """Without the wrappers that only assert what covey ensures anyway. They can take half of a step."""
    if type(game).__name__ == "turn_based_aec_to_parallel_wrapper":  # It has the idle agents act too.
        game = game.aec_env
    if type(game).__name__ == "aec_to_parallel_wrapper":
        game.aec_env = without_checks(game.aec_env)
    wrappers = importlib.import_module("pettingzoo.utils.wrappers")
    while type(game) in (wrappers.OrderEnforcingWrapper, wrappers.AssertOutOfBoundsWrapper):
        game = game.env
    return game


def registered_games(env_id: str) -> dict[str, Any]:
    """PettingZoo's specs by id, if this id may be among them. A parallel form wins over a turn-based one."""
    family = env_id.partition("/")[0]
    if family in _FAMILIES:
        require_extra(env_id, "pettingzoo", "pettingzoo")
        importlib.import_module("pettingzoo")
    if family == "mpe":
        if not importlib.util.find_spec("mpe2"):
            raise ConfigError(f"{env_id} is in mpe2, which is not installed. Run: pip install mpe2")
        importlib.import_module("mpe2")
    zoo = sys.modules.get("pettingzoo")
    return {**getattr(zoo, "aec_registry", {}), **getattr(zoo, "parallel_registry", {})}


def maker_of(spec: Any) -> Callable[..., Any]:
    try:
        entry = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    except ImportError as error:
        raise ConfigError(
            f"{spec.id} cannot be imported: {error}. Run: pip install 'pettingzoo[{spec.namespace}]'"
        ) from error
    limit = {} if spec.max_cycles in (None, -1) else {"max_cycles": spec.max_cycles}
    maker = functools.partial(entry, **(limit | spec.kwargs))
    vars(maker)["__name__"] = spec.id
    return maker
