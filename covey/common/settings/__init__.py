"""Typed settings. Each is declared once, and has one name as flag, TOML key and keyword."""

import re
import types
import typing
from collections.abc import Iterable, KeysView, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from covey.common.errors import ConfigError, suggest
from covey.common.secrets import redacted
from covey.common.settings.foreign_names import translate

_NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)([kmb]?)")
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}

RESERVED_NAMES = frozenset(
    """
    steps anneal_steps seed dir preset init_from prefill env_args native_envs action_mask frame_stack
    clip_rewards actors envs_per_actor rollout_steps shards schedule lag sample_slack device compile
    deterministic inline address actor_cpus learner_cpus shard_cpus actor_resources learner_resources
    shard_resources wait_for_resources actor_threads learner_threads eval_every eval_episodes eval_max_steps
    eval_lag eval_video stop_at_return checkpoint_every checkpoint_replay keep_last keep_best keep_metric
    round_timeout storage_timeout max_recoveries log_every log_file tensorboard progress
    """.split()  # noqa: SIM905
)
"""Run settings that an algorithm may not declare. It keeps any other name, so that a new one breaks none."""


def read_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, str):
        return value
    match = _NUMBER.fullmatch(value.strip().lower().replace("_", ""))
    if match is None:
        raise ValueError("must be a number, such as 0.5, 3e-4, 500k or 1_000_000")
    number = Decimal(match[1]) * _SUFFIXES[match[2]]
    return int(number) if number == number.to_integral_value() else float(number)


Count = Annotated[int, BeforeValidator(read_number)]
"""A whole number, however people write it: 1e6, 1_000_000, 500k."""
Real = Annotated[float, BeforeValidator(read_number)]


def _names(value: Any) -> Any:
    listed = [value] if isinstance(value, str | int) else value
    return [str(name) for name in listed] if isinstance(listed, list | tuple) else value


Names = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_names)]


def parse_count(value: Any, rule: str, least: int = 0) -> int:
    """A whole number, as a setting would take it. `rule` opens the error."""
    try:
        number = read_number(value)
        if number >= least and number == int(number):
            return int(number)
    except (TypeError, ValueError, OverflowError):
        pass  # The error below covers these too.
    raise ConfigError(f"{rule}, not {value!r}.")


def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As TOML and JSON give them back."""
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}


def spell(key: str) -> str:
    """A setting's own name, from any way of writing it."""
    return key.strip().lower().replace("-", "_")


def require_known(keys: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for key in keys:
        if key not in known:
            raise ConfigError(f"There is no setting '{key}'.{translate(key, known) or suggest(key, known)}")


@dataclass(frozen=True)
class Trait:
    """What a setting is like. It stands in the field's type, as in `seed: Annotated[int, FIXED]`."""

    meaning: str
    implies: tuple["Trait", ...] = ()

    def covers(self, other: "Trait") -> bool:
        return self == other or any(trait.covers(other) for trait in self.implies)


FIXED = Trait("Saved state depends on it, so a resume cannot change it.")
INITIAL = Trait("It only says how a new policy starts, so steering cannot change it.")


@dataclass(frozen=True)
class Items:
    """In the type of a list or a table: how a flag takes its items."""

    metavar: str
    is_repeated: bool = True
    """Whether the flag is given once for each, and has the setting's name in the singular."""


class Settings(BaseModel):
    """Frozen and checked on creation. A mistake raises `ConfigError`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        """A subclass that only gives a setting another default keeps that setting's limits and help."""
        inherited = {
            name: field
            for base in reversed(cls.__bases__)
            if issubclass(base, Settings)
            for name, field in base.model_fields.items()
        }
        for name, field in cls.model_fields.items():
            if name in inherited and _only_sets_default(field, inherited[name]):
                field.annotation = inherited[name].annotation
                field.metadata = [*inherited[name].metadata, *field.metadata]
            if name in inherited:
                field.description = field.description or inherited[name].description
        # A user's algorithm gives these two traits by extending a class variable.
        for trait, listed in ((FIXED, "fixed_settings"), (INITIAL, "initial_settings")):
            if hasattr(cls, listed):
                setattr(cls, listed, tuple(dict.fromkeys([*having(cls, trait), *getattr(cls, listed)])))

    def __init__(self, **settings: Any) -> None:
        self._check_each(settings)
        for name, reason in self.unused().items():
            require_defaults(self, [name], f"has no effect {reason}. Leave it out.")

    def _check_each(self, settings: Mapping[str, Any]) -> None:
        require_known(settings, type(self).model_fields)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ConfigError(" ".join(map(_explain, error.errors()))) from None

    @classmethod
    def checked_alone(cls, settings: Mapping[str, Any]) -> Self:
        """Each value is checked, but not whether it can apply."""
        unchecked = cls.__new__(cls)
        unchecked._check_each(settings)
        return unchecked

    @model_validator(mode="before")
    @classmethod
    def _fold_choices(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value.strip().lower()
            if isinstance(value, str) and typing.get_origin(cls.model_fields[name].annotation) is Literal
            else value
            for name, value in settings.items()
        }

    def unused(self) -> dict[str, str]:
        """The settings that cannot apply, given the others, each with the words for why."""
        return {}

    @classmethod
    def keeps_none(cls, name: str) -> bool:
        """Whether None is a value of this setting. For most it stands for the default."""
        field = cls.model_fields[name]
        allows = field.annotation is Any or type(None) in typing.get_args(field.annotation)
        return allows and field.default is not None

    def values(self) -> dict[str, Any]:
        """The settings that apply and have a value."""
        unused = self.unused()
        return {
            name: value
            for name, value in self
            if name not in unused and (value is not None or self.keeps_none(name))
        }

    def replace(self, **changes: Any) -> Self:
        """A copy with these changes. Settings that were never given stay so, for a preset to fill in."""
        given = {name: value for name, value in self.values().items() if name in self.model_fields_set}
        return type(self)(**{**given, **changes})


def having(kind: type[Settings], trait: Trait) -> KeysView[str]:
    """The names of the settings that have it. One that a subclass declares again keeps its traits."""
    return {
        name: None
        for base in kind.__mro__
        if issubclass(base, Settings)
        for name, field in base.model_fields.items()
        if any(isinstance(mark, Trait) and mark.covers(trait) for mark in field.metadata)
    }.keys()


def require_defaults(settings: Settings, names: Iterable[str], complaint: str) -> None:
    """`complaint` follows the name of the first that has another value."""
    for name in names:
        if getattr(settings, name) != type(settings).model_fields[name].default:
            raise ConfigError(f"{name} {complaint}")


def _only_sets_default(field: FieldInfo, inherited: FieldInfo) -> bool:
    """False if the field has another type, its own limits, or a default that the inherited ones refuse."""
    declared = inherited.rebuild_annotation()
    has_limits = not all(isinstance(mark, Trait) for mark in field.metadata)
    if has_limits or declared == field.annotation or bare(declared) != field.annotation:
        return False
    try:
        TypeAdapter(declared).validate_python(field.default)
    except ValidationError:
        return False
    return True


def bare(annotation: Any) -> Any:
    """The type without the limits on it or on its parts."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return bare(parts[0])
    if origin in (typing.Union, types.UnionType):
        return typing.Union[tuple(map(bare, parts))]  # noqa: UP007
    return types.GenericAlias(origin, tuple(map(bare, parts))) if origin in (tuple, list) else annotation


def _explain(problem: Mapping[str, Any]) -> str:
    message = re.sub(r"^(Input|String|Tuple|List|Value) should", "must", problem["msg"])
    message = re.sub(r"must have at least 1 (character|item).*", "must not be empty", message)
    message = message.removeprefix("Value error, ").replace(" after validation", "").rstrip(".")
    if not problem["loc"]:
        return f"{message}."
    name = problem["loc"][0]
    value = redacted(problem["input"], str(name))
    return f"{name} = {value!r:.60} will not do: it {message[0].lower()}{message[1:]}."
