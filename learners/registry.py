"""Algorithms by name, and their settings as plain values."""

import inspect
from typing import Any

from covey.common import references
from covey.common.errors import ConfigError, suggest
from covey.common.settings import plain
from covey.learners.algorithm import Algorithm
from covey.learners.dqn.settings import DQN
from covey.learners.memory import CELLS, cell_of
from covey.learners.ppo.settings import PPO
from covey.learners.sac.settings import SAC
from covey.learners.team.settings import Team

BUILT_IN: dict[str, type[Algorithm]] = {"dqn": DQN, "ppo": PPO, "sac": SAC}


def find_algorithm(name: Any) -> type[Algorithm]:
    if references.is_unsaved(name):
        raise ConfigError(
            f"This run's algorithm has no import reference: {name}. Pass its class again, as algorithm=."
        )
    found = name
    if isinstance(name, str):
        if ":" not in name and name.strip().lower() not in BUILT_IN:
            raise ConfigError(
                f"There is no algorithm '{name}'.{suggest(name, BUILT_IN)} "
                f"Choose {', '.join(BUILT_IN)}, or name your own as file.py:Name."
            )
        found = references.load(name) if ":" in name else BUILT_IN[name.strip().lower()]
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise ConfigError(f"{name!r} is not an algorithm. Your own must subclass covey.extend.Algorithm.")
    if inspect.isabstract(found):
        raise ConfigError(
            f"{found.__name__} has yet to define {', '.join(sorted(found.__abstractmethods__))}."
        )
    return found


def algorithm_name(kind: type[Algorithm]) -> str:
    return next((name for name, known in BUILT_IN.items() if known is kind), None) or references.refer(kind)


def name_of(algorithm: Algorithm) -> str:
    return algorithm_name(algorithm.shared if isinstance(algorithm, Team) else type(algorithm))


def algorithms_in(algorithm: Algorithm) -> list[Algorithm]:
    return [one.algorithm for one in algorithm.members] if isinstance(algorithm, Team) else [algorithm]


def stored_settings(algorithm: Algorithm) -> dict[str, Any]:
    if isinstance(algorithm, Team):
        tables = {
            one.name: {
                "algorithm": name_of(one.algorithm),
                "agents": list(one.agents),
                **stored_settings(one.algorithm),
            }
            for one in algorithm.members
        }
        return {"policy": tables}
    settings = algorithm.values()
    if "network" in settings:
        settings["network"] = references.refer(settings["network"])
    if cell_of(algorithm) is not None:
        cell = settings["memory"]
        is_built_in = isinstance(cell, str) and cell.strip().lower() in CELLS
        settings["memory"] = cell.strip().lower() if is_built_in else references.refer(cell)
    return plain(settings)
