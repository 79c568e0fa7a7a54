"""From an env's name to its maker: a Gymnasium spec, a class or a function."""

import dataclasses
import importlib
import importlib.util
import re
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)

from covey.actors.envs.adapters.gymnax_envs import GymnaxMaker, import_gymnax
from covey.actors.envs.adapters.pools import PoolMaker
from covey.actors.envs.adapters.wrappers import parse_arguments
from covey.actors.envs.agents.zoo import maker_of, registered_games
from covey.common import references, trust
from covey.common.errors import ConfigError, require_extra, suggest
from covey.common.secrets import secrets_in
from covey.common.trust.identity import locate

_EXTRAS = {
    "ale_py": ("atari", "ale_py", "cv2"),
    "gymnasium.envs.box2d": ("box2d", "Box2D", "pygame"),
    "gymnasium.envs.mujoco": ("mujoco", "mujoco", "imageio"),
    "minatar": ("minatar", "minatar"),
}
"""The module of an entry point, its extra, and the modules that the extra brings."""

_PACKAGES = {
    "minigrid": r"(minigrid|babyai)-",
    "highway_env": r"(highway|merge|roundabout|parking|intersection|racetrack|exit|two-way|u-turn"
    r"|lane-keeping|random-road)(-|$)",
    "popgym": r"popgym-",
    "gymnasium_robotics": r"fetch(reach|push|slide|pick)|hand(reach|manipulate)|adroithand|(point|ant)maze"
    r"|frankakitchen",
}
"""Well-known packages that register their ids when they are imported, and how those ids begin."""


def find_maker(name: str) -> Any:
    place, _, last = name.rpartition(":")
    if not place:
        return _find_spec(name)
    module = import_gymnax() if place == "gymnax" else references.load_module(place)
    if hasattr(module, last.split(".")[0]):
        return references.load(name)
    makers: dict[str, Any] = {"envpool": PoolMaker, "gymnax": GymnaxMaker}
    return makers[place].find(last) if place in makers else _find_spec(last, also=dir(module))


def entry_point_of(env: Any) -> str | None:
    """How a later process can find an id that the user's own code has registered. None for any other env."""
    spec = _registered(env) if isinstance(env, str) and ":" not in env else None
    return None if spec is None else describe_entry_point(spec)


def describe_entry_point(spec: EnvSpec) -> str | None:
    """A reference with the spec's arguments. If literals cannot hold those, the module with the id."""
    entry = spec.entry_point or spec.vector_entry_point
    reference = entry if isinstance(entry, str) else references.refer(entry)
    place = reference.rpartition(":")[0]
    is_found_anyway = place.partition(".")[0] in {"gymnasium", *_EXTRAS, *_PACKAGES}
    if is_found_anyway or references.is_unsaved(reference) or place in ("", "__main__"):
        return None
    place = str(locate(reference) or place)  # A later command may not have it on its import path.
    reference = references.lasting(f"{place}:{references.name_in(reference)}")
    limit = {} if spec.max_episode_steps is None else {"max_episode_steps": spec.max_episode_steps}
    arguments = spec.kwargs | limit
    call = f"({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
    try:
        is_plain = parse_arguments(call, reference) == ((), arguments) and not secrets_in(arguments)
    except ConfigError:
        is_plain = False
    is_whole = is_plain and not (spec.vector_entry_point or spec.additional_wrappers)
    return reference + call if is_whole else references.lasting(f"{place}:{spec.id}")


def register_again(env: Any, entry_point: str | None, where: str) -> None:
    """Makes an id known that only the user's import had registered. `entry_point` comes from `where`."""
    if entry_point is None or not isinstance(env, str) or ":" in env or _registered(env):
        return
    trust.require_trusted({"env_entry_point": entry_point}, where)
    reference, call = references.split_call(entry_point)
    references.load_module(reference.rpartition(":")[0])  # Most register their ids as they are imported.
    if call and not _registered(env):
        arguments = parse_arguments(call, entry_point)[1]
        limit = arguments.pop("max_episode_steps", None)
        gym.register(env, references.load(reference), max_episode_steps=limit, kwargs=arguments)


def creator_of(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _find_spec(env_id: str, also: list[str] | None = None) -> Any:
    spec = gym.registry.get(env_id)
    if spec is None:
        _register_family(env_id)
        spec = _registered(env_id)
    package = next((name for name, start in _PACKAGES.items() if re.match(start, env_id.lower())), None)
    if spec is None and package:
        if not importlib.util.find_spec(package):
            raise ConfigError(
                f"There is no environment '{env_id}'. It looks like one of {package}, which is not "
                f"installed. Run: pip install {package.replace('_', '-')}"
            )
        importlib.import_module(package)
        spec = _registered(env_id)
    games = {} if spec else registered_games(env_id)
    if game := games.get(re.sub(r"_v(?=\d+$)", "-v", env_id)):
        return maker_of(game)
    if spec is None:
        also = [*(also or ()), *games]
        raise ConfigError(
            f"There is no environment '{env_id}'.{suggest(env_id, [*gym.registry, *(also or [])])} "
            "Name your own as module:Id, module:Class or file.py:Class."
        )
    for module in _EXTRAS:
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith(module):
            require_extra(env_id, *_EXTRAS[module])
    # A worker's __main__ is not the user's script, so such a class has to travel by value.
    in_script = {
        key: creator_of(entry)
        for key in ("entry_point", "vector_entry_point")
        if isinstance(entry := getattr(spec, key), str) and entry.startswith("__main__:")
    }
    return dataclasses.replace(spec, **in_script)


def _registered(env_id: str) -> EnvSpec | None:
    """Without a version, the newest."""
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error:
        return None
    if version is not None or env_id in gym.registry:
        return gym.registry.get(env_id)
    return gym.registry.get(get_env_id(namespace, name, find_highest_version(namespace, name)))


def _register_family(env_id: str) -> None:
    """Import the package whose ids look like this one, since only then are they registered."""
    if env_id.lower().startswith("ale/") or "NoFrameskip" in env_id:
        require_extra(env_id, *_EXTRAS["ale_py"])
        importlib.import_module("ale_py")
    elif env_id.lower().startswith("minatar/") and not any(
        key.startswith("MinAtar/") for key in gym.registry
    ):
        require_extra(env_id, *_EXTRAS["minatar"])
        importlib.import_module("minatar.gym").register_envs()
    elif env_id.endswith(("-v0", "-v4")) and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # Its older ids have nothing else to know them by.
