"""From whatever the user names as an environment to something that makes it, in any process."""

import inspect
import numbers
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from covey.actors.envs.adapters.atari import is_atari, make_atari
from covey.actors.envs.adapters.foreign import drops_steps, refuse_foreign
from covey.actors.envs.adapters.gymnax_envs import as_gymnax
from covey.actors.envs.adapters.instance import Instance
from covey.actors.envs.adapters.masks import INFO, with_mask_in_info
from covey.actors.envs.adapters.pools import with_seeded_pool
from covey.actors.envs.adapters.simulators import simulator_kind
from covey.actors.envs.adapters.wrappers import NamedWrapper, WrapperLike, naming_missing_packages
from covey.actors.envs.agents.zoo import is_game, without_checks
from covey.actors.envs.arguments import ArgumentCopier, read_argument
from covey.actors.envs.registry import creator_of, find_maker
from covey.common import references
from covey.common.errors import ConfigError, suggest
from covey.common.secrets import keep_secret

AnyEnv = gym.Env[Any, Any] | VectorEnv[Any, Any, Any]
EnvLike = str | Callable[..., AnyEnv]

TIME_LIMIT = "max_episode_steps"
_FACTORIES = ("env", "parallel_env", "raw_env")
"""PettingZoo's habit, by which the module has the env's name."""
OFFERED = ("seed", "env_index", "evaluation")
"""What a factory is given if it has a parameter of that name, with no default and no value in `env_args`."""


@dataclass(frozen=True)
class EnvSource:
    """Makes one kind of env. It pickles, so an env registered only in the driver reaches the workers."""

    reference: str
    """What a run stores to find the env again."""
    maker: EnvSpec | Callable[..., AnyEnv]
    args: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[NamedWrapper, ...] = ()
    mask_from: str = INFO
    autoreset: str | None = None
    """The mode of a vector env that declares none."""
    evaluation: bool = False
    first_env_index: int = 0
    """Added to each `env_index`, to keep clear of the envs that others hold."""
    _copier: ArgumentCopier = field(default_factory=ArgumentCopier, repr=False, compare=False)
    _instance: Instance = field(default_factory=Instance, repr=False, compare=False)

    @classmethod
    def find(
        cls,
        env: EnvLike,
        args: Mapping[str, Any] | None = None,
        wrappers: Sequence[WrapperLike] = (),
        mask_from: str = INFO,
        autoreset: str | None = None,
        single_instance: bool | None = None,
    ) -> "EnvSource":
        refuse_foreign(env, "The env is")
        found, instance = tuple(map(NamedWrapper.find, wrappers)), Instance(single_instance)
        if isinstance(env, gym.Env | VectorEnv) or is_game(env) or simulator_kind(env):
            if instance.offer(_adapted(env, 1), is_users=True) is not instance.lent:
                raise ConfigError(
                    "Every actor makes its own envs, so covey needs a way to make one, not an instance. "
                    "Pass the id, the class, or a function such as `lambda: MyEnv(size=8)`. For an env that "
                    "can exist only once, pass single_instance=True."
                )
            if args:
                raise ConfigError("env_args have no effect on an env that is already made. Leave them out.")
            kind: Any = type(getattr(env, "unwrapped", env))
            return cls(references.unsaved(kind), kind, {}, found, mask_from, autoreset, _instance=instance)
        if references.is_unsaved(env):
            raise ConfigError(
                f"This run's env has no import reference: {env}. Pass it again, as env= in Python "
                "or as --env file.py:Name."
            )
        maker = find_maker(env) if isinstance(env, str) else env
        if not isinstance(maker, EnvSpec) and not callable(maker):
            raise ConfigError(
                f"{env!r} is not an env. Give a Gymnasium id, a class, or a function that makes one."
            )
        source = cls(references.refer(env), maker, {}, found, mask_from, autoreset, _instance=instance)
        return source.with_args(args or {})

    @property
    def instance(self) -> Any:
        """The env, if it exists only once and has been made."""
        return self._instance.lent

    def close(self) -> None:
        """That env, unless the user has made it."""
        self._instance.close()

    def __getstate__(self) -> dict[str, Any]:
        """Another process is told only the name of such an env, whose very import may start a simulator."""
        named = {"maker": SimpleNamespace(__name__=self.name), "args": {}, "wrappers": ()}
        return vars(self) | (named if self.instance else {})

    def with_args(self, args: Mapping[str, Any]) -> "EnvSource":
        """With these on top of its own."""
        read = {key: read_argument(key, value) for key, value in args.items()}
        if TIME_LIMIT in read and (isinstance(self.maker, EnvSpec) or TIME_LIMIT not in self.parameters):
            read[TIME_LIMIT] = _time_limit(read[TIME_LIMIT])
        return replace(self, args={**self.args, **read})

    @property
    def name(self) -> str:
        if isinstance(self.maker, EnvSpec):
            return self.maker.id
        module, _, attribute = self.reference.rpartition(":")
        if attribute in _FACTORIES and not module.endswith(".py"):
            return module.rpartition(".")[2]
        return getattr(self.maker, "__name__", type(self.maker).__name__)

    @property
    def factory(self) -> Any:
        """The class, function or entry point that makes the env."""
        return self.maker.entry_point if isinstance(self.maker, EnvSpec) else self.maker

    @property
    def is_atari(self) -> bool:
        return isinstance(self.maker, EnvSpec) and is_atari(self.maker)

    @property
    def has_native_form(self) -> bool:
        """Whether `make` can give a native vector env that is the same env."""
        is_bare = not self.wrappers and self.mask_from == INFO and not self.instance
        return (
            is_bare
            and isinstance(self.maker, EnvSpec)
            and not self.is_atari
            and _has_native_twin(self.maker, self.args)
        )

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        if isinstance(self.maker, EnvSpec):
            return _parameters(creator_of(self.maker.entry_point or self.maker.vector_entry_point))
        return _parameters(self.maker)

    @property
    def asks_for(self) -> list[str]:
        given = {*self.args, *(self.maker.kwargs if isinstance(self.maker, EnvSpec) else ())}
        return [
            name
            for name, parameter in self.parameters.items()
            if name in OFFERED and name not in given and parameter.default is parameter.empty
        ]

    def make(self, count: int = 1, native: bool = False, seed: int = 0, env_index: int = 0) -> AnyEnv:
        """One env, or a vector of `count` if the maker gives vectors or `native` finds a native one."""
        env = self.instance or self._instance.offer(self._make_new(count, native, seed, env_index))
        try:
            for place, wrapper in enumerate(self.wrappers):
                keep_secret(f"wrapper {place}", wrapper.secrets)
                env = wrapper.apply(env)
            wrapped: AnyEnv = env if is_game(env) else with_mask_in_info(env, self.mask_from)
        except Exception:
            env.close()
            raise
        return wrapped

    def _make_new(self, count: int, native: bool, seed: int, env_index: int) -> Any:
        offered = dict(zip(OFFERED, (seed, self.first_env_index + env_index, self.evaluation), strict=True))
        args = self._copier.copy(self.args) | {name: offered[name] for name in self.asks_for}
        env = self._make_bare(args, count, native and not self.wrappers and self.mask_from == INFO)
        refuse_foreign(env, f"{self.name} gave")
        env = _adapted(env, count)
        if not (isinstance(env, gym.Env | VectorEnv) or is_game(env)):
            raise ConfigError(
                f"{self.name} gave a {type(env).__name__}, not a gymnasium.Env, a Gymnasium vector env, a "
                "PettingZoo env or a simulator of Isaac Lab, rsl_rl or gymnax. An env of the old `gym` "
                "package has to be ported or wrapped first."
            )
        return env

    def _make_bare(self, args: dict[str, Any], count: int, native: bool) -> Any:
        maker = self.maker
        if not isinstance(maker, EnvSpec):
            if "num_envs" in self.parameters:
                args.setdefault("num_envs", count)
            return _call_with_time_limit(maker, args)
        if is_atari(maker):
            return make_atari(maker, args)
        if maker.entry_point is None or (native and _has_native_twin(maker, args)):
            return gym.make_vec(maker, count, "vector_entry_point", **args)
        return gym.make(maker, disable_env_checker=True, **args)

    @contextmanager
    def explaining_arguments(self) -> Iterator[None]:
        """Turn an error over `env_args` into the mistake that it is."""
        try:
            with naming_missing_packages(self.name):
                yield
        except ConfigError:
            raise
        except TypeError as error:
            wrong = [key for key in self.args if _is_unexpected(key, error)]
            if not wrong and "required positional argument" not in str(error):
                raise
            hint = suggest(wrong[0], self.parameters) if wrong else " Give it with --env-arg key=value."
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


def _adapted(env: Any, count: int) -> Any:
    if is_game(env):
        return without_checks(env)
    if kind := simulator_kind(env):
        return kind(env)
    return as_gymnax(env, count) or with_seeded_pool(env)


def _parameters(maker: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(maker).parameters
    except ValueError:  # Classes of extension modules have no signature.
        return {}


def _is_unexpected(key: str, error: TypeError) -> bool:
    return f"unexpected keyword argument '{key}'" in str(error)


def _time_limit(value: Any) -> int | None:
    """None leaves an id's own limit, and -1 lifts it, as in `gymnasium.make`."""
    if value is None:
        return None
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (value >= 1 or value == -1) and value % 1 == 0):
        raise ConfigError(
            f"The env argument {TIME_LIMIT} is {value!r}. Give a whole number of at least 1, without quotes."
        )
    return int(value)


def _call_with_time_limit(maker: Callable[..., Any], args: dict[str, Any]) -> Any:
    """A maker that takes `max_episode_steps` gets it. For any other it is a time limit, as for an id."""
    try:
        env = maker(**args)
    except TypeError as error:
        takes_none = "takes no arguments" in str(error)  # A class without an __init__.
        if TIME_LIMIT not in args or not (_is_unexpected(TIME_LIMIT, error) or takes_none):
            raise
        limit, env = args.pop(TIME_LIMIT), maker(**args)
    else:
        limit = args.get(TIME_LIMIT)
        if limit is None or TIME_LIMIT in _parameters(maker) or not isinstance(env, gym.Env):
            return env
        # Its **kwargs took the argument, and may have dropped it.
        if env.has_wrapper_attr("_max_episode_steps") and env.get_wrapper_attr("_max_episode_steps") == limit:
            return env
    if limit not in (None, -1) and is_game(env):
        raise ConfigError(
            f"{TIME_LIMIT} does not work with PettingZoo envs. Give the env's own limit, such as max_cycles."
        )
    if limit not in (None, -1) and (simulator_kind(env) or as_gymnax(env, 1)):
        raise ConfigError(f"{TIME_LIMIT} does not work with a batched simulator. Set its own time limit.")
    if limit in (None, -1) or not isinstance(env, gym.Env | VectorEnv):
        return env
    return NamedWrapper(f"TimeLimit (for {TIME_LIMIT})", gym.wrappers.TimeLimit, None, (limit,)).apply(env)


def _has_native_twin(spec: EnvSpec, args: Mapping[str, Any]) -> bool:
    """Whether a native vector env exists that would be the same env, with these arguments."""
    if spec.vector_entry_point is None or spec.additional_wrappers or args.get(TIME_LIMIT, 1) in (None, -1):
        return False
    creator = creator_of(spec.vector_entry_point)
    return not drops_steps(creator) and {*args, *spec.kwargs} <= set(_parameters(creator))
