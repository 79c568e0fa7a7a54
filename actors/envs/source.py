"""From whatever the user names as an environment to something that makes it, in any process."""

import dataclasses
import importlib
import importlib.util
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)
from gymnasium.vector import VectorEnv

from covey.actors.envs.arguments import ArgumentCopier, read_argument
from covey.actors.envs.atari import is_atari, make_atari
from covey.common import references
from covey.common.errors import ConfigError, require_extra, suggest

AnyEnv = gym.Env[Any, Any] | VectorEnv[Any, Any, Any]
EnvLike = str | Callable[..., AnyEnv]

_EXTRAS = {
    "ale_py": ("atari", "ale_py", "cv2"),
    "gymnasium.envs.box2d": ("box2d", "Box2D", "pygame"),
    "gymnasium.envs.mujoco": ("mujoco", "mujoco", "imageio"),
    "minatar": ("minatar", "minatar"),
}
"""The module of an entry point, its extra, and the modules that the extra brings."""


@dataclass(frozen=True)
class EnvSource:
    """Makes one kind of env. It pickles, so an env registered only in the driver reaches the workers."""

    reference: str
    """What a run stores to find the env again."""
    maker: EnvSpec | Callable[..., AnyEnv]
    args: Mapping[str, Any] = field(default_factory=dict)
    _copier: ArgumentCopier = field(default_factory=ArgumentCopier, repr=False, compare=False)

    @classmethod
    def find(cls, env: EnvLike, args: Mapping[str, Any] | None = None) -> "EnvSource":
        if isinstance(env, gym.Env | VectorEnv):
            raise ConfigError(
                "Every actor makes its own envs, so covey needs a way to make one, not an instance. "
                "Pass the id, the class, or a function such as `lambda: MyEnv(size=8)`."
            )
        if references.is_unsaved(env):
            raise ConfigError(
                f"This run's env has no import reference: {env}. Pass it again, as env= in Python "
                "or as --env file.py:Name."
            )
        args = {key: read_argument(key, value) for key, value in (args or {}).items()}
        maker = _find_maker(env) if isinstance(env, str) else env
        if not isinstance(maker, EnvSpec) and not callable(maker):
            raise ConfigError(
                f"{env!r} is not an env. Give a Gymnasium id, a class, or a function that makes one."
            )
        return cls(references.refer(env), maker, args)

    @property
    def name(self) -> str:
        if isinstance(self.maker, EnvSpec):
            return self.maker.id
        return getattr(self.maker, "__name__", type(self.maker).__name__)

    @property
    def factory(self) -> Any:
        """The class, function or entry point that makes the env."""
        return self.maker.entry_point if isinstance(self.maker, EnvSpec) else self.maker

    @property
    def is_atari(self) -> bool:
        return isinstance(self.maker, EnvSpec) and is_atari(self.maker)

    def make(self, count: int = 1, native: bool = False) -> AnyEnv:
        """One env, or a vector of `count` if the maker gives vectors or `native` finds a native one."""
        maker, args = self.maker, self._copier.copy(self.args)
        if not isinstance(maker, EnvSpec):
            if "num_envs" in _parameters(maker):
                args.setdefault("num_envs", count)
            return maker(**args)
        if is_atari(maker):
            return make_atari(maker, args)
        if maker.entry_point is None or (native and _has_native_twin(maker, args)):
            return gym.make_vec(maker, count, "vector_entry_point", **args)
        return gym.make(maker, disable_env_checker=True, **args)

    @contextmanager
    def explaining_arguments(self) -> Iterator[None]:
        """Turn an error over `env_args` into the mistake that it is."""
        try:
            yield
        except TypeError as error:
            wrong = [key for key in self.args if f"unexpected keyword argument '{key}'" in str(error)]
            if not wrong and "required positional argument" not in str(error):
                raise
            maker = _creator(self.maker.entry_point) if isinstance(self.maker, EnvSpec) else self.maker
            hint = suggest(wrong[0], _parameters(maker)) if wrong else " Give it with --env-arg key=value."
            cause = f"takes no argument '{wrong[0]}'" if wrong else f"cannot be made: {error}"
            raise ConfigError(f"{self.name} {cause}.{hint}") from None
        except (LookupError, ValueError, AssertionError) as error:
            if not self.args:
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise ConfigError(
                f"{self.name} cannot be made with the env arguments {dict(self.args)}: {error!r}, "
                f"at {frame.filename}:{frame.lineno}."
            ) from error


def _parameters(maker: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(maker).parameters)
    except ValueError:  # Classes of extension modules have no signature.
        return []


def _creator(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _has_native_twin(spec: EnvSpec, args: Mapping[str, Any]) -> bool:
    """Whether a native vector env exists that would be the same env, with these arguments."""
    if spec.vector_entry_point is None or spec.additional_wrappers:
        return False
    return {*args, *spec.kwargs} <= set(_parameters(_creator(spec.vector_entry_point)))


def _find_maker(name: str) -> Any:
    place, _, last = name.rpartition(":")
    if not place:
        return _find_spec(name)
    module = references.load_module(place)
    if hasattr(module, last.split(".")[0]):
        return references.load(name)
    return _find_spec(last, also=dir(module))


def _find_spec(env_id: str, also: list[str] | None = None) -> EnvSpec:
    if env_id not in gym.registry:
        _register_family(env_id)
    spec = gym.registry.get(env_id) or _newest_version(env_id)
    if spec is None:
        raise ConfigError(
            f"There is no environment '{env_id}'.{suggest(env_id, [*gym.registry, *(also or [])])} "
            "Name your own as module:Id, module:Class or file.py:Class."
        )
    for module in _EXTRAS:
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith(module):
            require_extra(env_id, *_EXTRAS[module])
    # A worker's __main__ is not the user's script, so such a class has to travel by value.
    in_script = {
        key: _creator(entry)
        for key in ("entry_point", "vector_entry_point")
        if isinstance(entry := getattr(spec, key), str) and entry.startswith("__main__:")
    }
    return dataclasses.replace(spec, **in_script)


def _newest_version(env_id: str) -> EnvSpec | None:
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error:
        return None
    if version is not None:
        return None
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
