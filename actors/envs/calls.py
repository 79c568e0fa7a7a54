"""A call that the user makes on every env between two rounds, in a form that a checkpoint can hold."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from covey.common import secrets
from covey.common.errors import ConfigError

log = logging.getLogger("covey")

Kind = Literal["method", "value"]
_SECRET = "secret"


@dataclass(frozen=True)
class EnvCall:
    name: str
    arguments: Any
    """The positional and the keyword arguments, packed. None if a secret among them is lost."""
    assigns: bool = False
    """Whether `name` is an attribute that is set to the one argument."""

    @classmethod
    def of(
        cls, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], assigns: bool = False
    ) -> "EnvCall":
        if not isinstance(name, str):
            raise ConfigError(f"Give the name of the env's method or attribute as a string, not {name!r}.")
        if name in ("reset", "step", "close"):
            raise ConfigError(f"Only covey may call an env's {name}, since it keeps track of the episodes.")
        call = cls(name, _pack((tuple(args), dict(kwargs))), assigns)
        call.keep_secrets()
        return call

    def keep_secrets(self) -> None:
        """Each counts as the newest value of the env argument that has its name, which a resume gives."""
        args, kwargs = _unpack(self.arguments) or ((), {})
        for name, value in [(self.name, args), *kwargs.items()]:
            if new := [one for one in secrets.secrets_in(value, name) if not secrets.holds_secret(one)]:
                secrets.keep_secret(name, new)

    def concealed(self) -> "EnvCall":
        """As a checkpoint holds it."""

        def conceal(leaf: Any) -> Any:
            is_secret = type(leaf) in (str, int) and secrets.holds_secret(leaf)
            return {_SECRET: secrets.concealed(leaf)} if is_secret else leaf

        return replace(self, arguments=_with_leaves(self.arguments, conceal))

    def revealed(self) -> "EnvCall":
        """One that does nothing, if it took a secret that this process has not been given."""

        def reveal(leaf: Any) -> Any:
            if not isinstance(leaf, Mapping):
                return leaf
            found.append(secrets.revealed(leaf[_SECRET]))
            return found[-1]

        found: list[Any] = []
        arguments = _with_leaves(self.arguments, reveal)
        if None not in found:
            return replace(self, arguments=arguments)
        log.warning("The run's loop gave '%s' a secret, which is never stored. Give it again.", self.name)
        return replace(self, arguments=None)

    def on(self, env: Any) -> list[Any]:
        """One result, or one for each env of a Gymnasium vector. Each env gets arguments of its own."""
        if self.arguments is None:
            return []
        args, kwargs = _unpack(self.arguments)
        owner = _owner(env, self.name)
        if owner is None and isinstance(vector := env.unwrapped, SyncVectorEnv):
            return [result for single in vector.envs for result in self.on(single)]
        if owner is None and isinstance(vector, AsyncVectorEnv):
            method = ("set_wrapper_attr", self.name) if self.assigns else (self.name,)
            return list(vector.call(*method, *args, **kwargs))
        if self.assigns:
            setattr(owner, self.name, args[0])
            return [None]
        found = getattr(owner, self.name)
        return [copy.deepcopy(found(*args, **kwargs) if callable(found) else found)]


def kind_of(env: Any, name: str) -> Kind | None:
    """None if the env has nothing of that name."""
    if (owner := _owner(env, name)) is not None:
        return "method" if callable(getattr(owner, name)) else "value"
    if isinstance(vector := env.unwrapped, SyncVectorEnv):
        return kind_of(vector.envs[0], name)
    if isinstance(vector, AsyncVectorEnv) and all(vector.call("has_wrapper_attr", name)):
        return "method"  # Its `call` also reads values, and does not say which it did.
    return None


def attribute_of(env: Any, name: str) -> Any:
    """Under any wrappers, and for a `SyncVectorEnv` that of its first env. None if there is none."""
    if (owner := _owner(env, name)) is not None:
        return getattr(owner, name)
    return attribute_of(vector.envs[0], name) if isinstance(vector := env.unwrapped, SyncVectorEnv) else None


def repeat(calls: Sequence[EnvCall], env: Any, seed: int | None = None) -> None:
    """For a new env in the place of one that got these calls. Give a `seed` if it has yet to be reset."""
    actions = [functools.partial(env.reset, seed=seed)] if calls and seed is not None else []
    for action in (*actions, *(functools.partial(call.on, env) for call in calls)):
        try:
            action()
        except Exception:  # It may need a state that only the old env had. The later calls still count.
            log.warning("A new env raised when the run's calls were made on it again.", exc_info=True)


def _owner(env: Any, name: str) -> Any:
    """The outermost wrapper that has the attribute, or the env itself."""
    having = [layer for layer in _layers(env) if hasattr(layer, name)]
    # PettingZoo's wrappers pass on the reading of an attribute, but not its setting.
    holding = [layer for layer in having if name in dir(layer)]
    return next(iter(holding or having), None)


def _layers(env: Any) -> Iterator[Any]:
    yield env
    while env is not getattr(env, "unwrapped", env):
        if not (inner := [key for key in ("aec_env", "env") if hasattr(env, key)]):
            return
        env = getattr(env, "env" if "env" in dir(env) else inner[0])
        yield env


def _pack(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value.copy()
    if type(value) in (list, tuple):
        return {type(value).__name__: [_pack(item) for item in value]}
    if type(value) is dict:
        return {"dict": [_pack(item) for item in value.items()]}
    raise ConfigError(
        f"A checkpoint has to hold the arguments of a call to the envs, and cannot hold a "
        f"{type(value).__name__}. Use numbers, strings, None and NumPy arrays, in lists, tuples and dicts."
    )


def _with_leaves(packed: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(packed, Mapping) or _SECRET in packed:
        return change(packed)
    return {kind: [_with_leaves(item, change) for item in items] for kind, items in packed.items()}


def _unpack(packed: Any) -> Any:
    if not isinstance(packed, Mapping):
        return copy.copy(packed)
    ((kind, items),) = packed.items()
    return {"list": list, "tuple": tuple, "dict": dict}[kind](map(_unpack, items))
