"""The wrappers that a user names, such as `FrameStackObservation(stack_size=4)`, and those that do harm."""

import ast
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from covey.actors.envs.adapters.foreign import refuse_foreign
from covey.actors.envs.agents.zoo import is_game
from covey.common import references
from covey.common.errors import ConfigError, suggest
from covey.common.secrets import is_redacted, redacted, secrets_in

WrapperLike = str | Callable[[Any], Any]

_JSON_WORDS = {"true": True, "false": False, "null": None}
_STATISTICS = {
    "obs_rms": (
        "observations by running statistics, which a saved policy lacks, so it would play badly elsewhere",
        "--normalize-observations",
    ),
    "return_rms": (
        "rewards by running statistics, so returns and evaluations would not be the env's own",
        "--normalize-rewards",
    ),
}
"""By the attribute that holds them, in Gymnasium's wrappers and in the many copies of those."""


@contextmanager
def naming_missing_packages(who: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        if type(error) is ImportError and error.name:  # The module is there, but lacks what was asked of it.
            raise
        raise ConfigError(f"{who} needs a package that is missing, so install that: {error}") from error


@dataclass(frozen=True)
class NamedWrapper:
    reference: str
    """What a run stores to find it again, with its arguments but without their secrets."""
    single: Callable[..., Any] | None
    vector: Callable[..., Any] | None
    """What wraps a vector env. Gymnasium has most of its wrappers in both forms, under one name."""
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def find(cls, wrapper: WrapperLike) -> "NamedWrapper":
        if not isinstance(wrapper, str):
            return cls(references.refer(wrapper), *_forms(wrapper), secrets=tuple(secrets_in(wrapper)))
        if references.is_unsaved(wrapper):
            raise ConfigError(
                f"A wrapper of this run has no import reference: {wrapper}. Pass all its wrappers again, "
                "as wrappers= in Python or with --wrapper."
            )
        if is_redacted(wrapper):
            raise ConfigError(
                f"The wrapper {wrapper} takes a secret, which is never stored. Give all the wrappers again, "
                "with --wrapper or as wrappers=."
            )
        name, call = references.split_call(wrapper)
        args, keywords = parse_arguments(call, redacted(wrapper))
        with naming_missing_packages(f"The wrapper {name}"):
            forms = _forms(references.load(name)) if ":" in name else _gymnasiums(name)
        if not any(map(callable, forms)):
            raise ConfigError(f"{name} is not a wrapper. Give a class or a function that takes the env.")
        positional = list(zip(_parameter_names(forms[0] or forms[1]), args, strict=False))
        secrets = [one for key, value in (*positional, *keywords.items()) for one in secrets_in(value, key)]
        if secrets:
            shown = [repr(redacted(value, key)) for key, value in positional]
            shown += [f"{key}={redacted(value, key)!r}" for key, value in keywords.items()]
            call = f"({', '.join(shown)})"
        return cls(references.refer(name) + redacted(call), *forms, args, keywords, tuple(secrets))

    def apply(self, env: Any) -> Any:
        if type(env) is SyncVectorEnv and self.single:
            return wrap_each(env, self.apply)
        if is_game(env) and (self.vector is None or self.vector is not self.single):
            raise ConfigError(
                f"The wrapper {self.reference} is for Gymnasium envs, and this is a PettingZoo env. Name one "
                "for PettingZoo, as module:Name or file.py:Name."
            )
        wrap = self.vector if isinstance(env, VectorEnv) else self.single
        if wrap is None and self.single:
            raise ConfigError(
                f"The wrapper {self.reference} takes one env, and this is a vector env. Name a vector "
                "wrapper, or apply it to each env in your factory."
            )
        if wrap is None:
            raise ConfigError(f"The wrapper {self.reference} takes a vector env, and this is a single env.")
        try:
            with naming_missing_packages(f"The wrapper {self.reference}"):
                wrapped = wrap(env, *copy.deepcopy(self.args), **copy.deepcopy(self.keywords))
        except ConfigError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
            if (
                isinstance(error, AssertionError)
                and env.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
            ):
                raise ConfigError(
                    f"The wrapper {self.reference} cannot be applied: {error!r}. Gymnasium's observation "
                    "wrappers refuse a vector env that resets within the step. Change the env itself instead."
                ) from error
            raise ConfigError(
                f"The wrapper {self.reference} cannot be applied: {error!r}. Wrappers apply in the order "
                'given, and take arguments as in --wrapper "FrameStackObservation(stack_size=4)".'
            ) from error
        refuse_foreign(wrapped, f"The wrapper {self.reference} gave")
        if not (isinstance(wrapped, gym.Env | VectorEnv) or is_game(wrapped)):
            raise ConfigError(f"The wrapper {self.reference} gave a {type(wrapped).__name__}, not an env.")
        return wrapped


def _parameter_names(wrap: Any) -> Iterator[str]:
    """Of its positional arguments after the env, without end."""
    with suppress(ValueError, TypeError):  # Classes of extension modules have no signature.
        for parameter in list(inspect.signature(wrap).parameters.values())[1:]:
            while parameter.kind is parameter.VAR_POSITIONAL:
                yield parameter.name
            yield parameter.name
    yield from itertools.repeat("")


def wrap_each(vector: SyncVectorEnv, wrap: Callable[[Any], Any]) -> SyncVectorEnv:
    """Its envs can then still be taken out, to be seeded by episode and replayed."""
    envs, vector.envs = vector.envs, []
    makers: Any = (functools.partial(wrap, env) for env in envs)
    return SyncVectorEnv(makers, autoreset_mode=vector.autoreset_mode)


def layers_of(env: Any) -> Iterator[Any]:
    """A Gymnasium env and all that it wraps in this process, outermost first."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from layers_of(env.env)
    elif isinstance(env, SyncVectorEnv):
        for single in env.envs:
            yield from layers_of(single)


def wrapper_warnings(env: Any) -> tuple[str, ...]:
    """For wrappers whose running statistics stay in the env. Those that are frozen do no harm."""
    found: dict[str, str] = {}
    for layer, attribute in itertools.product(layers_of(env), _STATISTICS):
        if isinstance(layer, AsyncVectorEnv):
            if any(layer.call("has_wrapper_attr", attribute)):
                found.setdefault(attribute, "A wrapper in the AsyncVectorEnv")
        elif attribute in vars(layer) and getattr(layer, "update_running_mean", True):
            found.setdefault(attribute, type(layer).__name__)
    return tuple(
        "{} scales the {}. Remove it: covey's own {} does the same.".format(name, *_STATISTICS[attribute])
        for attribute, name in found.items()
    )


def _forms(wrapper: Any) -> tuple[Any, Any]:
    """For one env and for a vector env. A function may take either."""
    if isinstance(wrapper, type) and issubclass(wrapper, VectorWrapper):
        return None, wrapper
    return wrapper, None if isinstance(wrapper, type) and issubclass(wrapper, gym.Env) else wrapper


def _gymnasiums(name: str) -> tuple[Any, Any]:
    modules: tuple[Any, ...] = (gym.wrappers, gym.wrappers.vector)
    single, vector = (getattr(module, name) if name in module.__all__ else None for module in modules)
    if single is None and vector is None:
        place, _, last = name.rpartition(".")
        hint = f" Did you mean '{place}:{last}'?" if place else suggest(name, gym.wrappers.__all__)
        raise ConfigError(
            f"Gymnasium has no wrapper '{name}'.{hint} Name any other as module:Name or file.py:Name."
        )
    return single, vector


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def parse_arguments(call: str, whole: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`call` is empty, or literals in brackets. Nothing in it is run."""
    try:
        parsed = _JsonWords().visit(ast.parse(f"wrapper{call or '()'}", mode="eval")).body
        if isinstance(parsed, ast.Call) and isinstance(parsed.func, ast.Name):
            keywords = {pair.arg: ast.literal_eval(pair.value) for pair in parsed.keywords if pair.arg}
            if len(keywords) == len(parsed.keywords):
                return tuple(map(ast.literal_eval, parsed.args)), keywords
    except (SyntaxError, ValueError, TypeError):
        pass  # The error below covers these too.
    raise ConfigError(
        f"The arguments of the wrapper {whole} must be literals: numbers, quoted strings, True, False, None, "
        "and lists, tuples or dicts of those. For anything else, write a function that wraps the env, and "
        "name it as file.py:function."
    )
