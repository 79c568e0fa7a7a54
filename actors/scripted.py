"""A policy that is the user's own code: a function of an observation, or an object with `act`."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from covey.actors.envs.restore.audit import shared_digests
from covey.actors.envs.restore.fingerprint import digest_of_value
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.spaces.actions import Actions, Choices
from covey.actors.spaces.encoding import BoxScale, encode_choices
from covey.actors.spaces.nesting import value_at
from covey.actors.spaces.observations import BadValue, require
from covey.common import references
from covey.common.errors import ConfigError
from covey.common.state import Array

_OFFERED = ("mask", "rng")


def is_code(value: Any) -> bool:
    """Whether it is such a policy, or a reference to one."""
    return (
        references.is_reference(value) if isinstance(value, str) else callable(value) or hasattr(value, "act")
    )


class Scripted:
    def __init__(self, code: Any) -> None:
        """`code` may also be a reference, or a class that needs no arguments. With None it acts at random."""
        code = references.load(code) if isinstance(named := code, str) else code
        self.name = references.name_in(named) if isinstance(named, str) else _name_of(code)
        self.code = code() if isinstance(code, type) and hasattr(code, "act") else code
        self.has_state = callable(getattr(self.code, "reset", None))
        self._takes = _offers_taken(self.name, self._function) if code is not None else []

    @property
    def _function(self) -> Any:
        return getattr(self.code, "act", self.code)

    def begin(self) -> "Scripted":
        """For one agent's episode. An object with `reset` is copied, since several are played at once."""
        if not self.has_state:
            return self
        own = copy.deepcopy(self)
        own.code.reset()
        return own

    def choose(
        self, observation: Any, legal: Array | None, actions: Actions, rng: np.random.Generator
    ) -> Array:
        """One action [1, ...], in the form that a policy gives."""
        if self.code is None:
            return actions.random(legal, 1, rng)
        mask = (
            None
            if legal is None or not actions.choices
            else actions.choices.write_mask(legal).astype(np.int8)
        )
        offers = {"mask": mask, "rng": rng}
        action = self._function(observation, **{name: offers[name] for name in self._takes})
        try:
            return _encoded(action, legal, actions)
        except BadValue as bad:
            hint = " Give it a parameter named mask." * (legal is not None and "mask" not in self._takes)
            raise ConfigError(f"{self.name} returned {action!r:.80}, and the {bad}.{hint}") from None

    def digest(self) -> int:
        """Of what it holds itself, as an object's attributes."""
        cells = [cell.cell_contents for cell in getattr(self.code, "__closure__", None) or ()]
        return digest_of_value([self.code, *cells], Scope(self.code))

    def digests(self) -> dict[str, int]:
        """Of all that it could remember between two calls, by name."""
        return {self.name: self.digest()} | shared_digests(self.code, [self.code, type(self.code)])


def _name_of(code: Any) -> str:
    return "random" if code is None else getattr(code, "__name__", type(code).__name__)


def _offers_taken(name: str, function: Callable[..., Any]) -> list[str]:
    try:
        signature = inspect.signature(function)
        takes = [offer for offer in _OFFERED if offer in list(signature.parameters)[1:]]
        signature.bind(None, **dict.fromkeys(takes))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{name} is no policy ({error}). Give a function of an observation, or an object with such a "
            f"method `act`. Besides, it may take {' and '.join(_OFFERED)}."
        ) from None
    return takes


def _encoded(action: Any, legal: Array | None, actions: Actions) -> Array:
    pieces = []
    for part in actions.parts:
        try:
            value = np.asarray(value_at(action, part.path)).astype(np.float64).reshape(1, part.actions.width)
        except (KeyError, IndexError, TypeError, ValueError):
            raise BadValue(part.name, f"has to be of {part.actions.space}") from None
        require(np.isfinite(value), part.name, "is not a finite number", value)
        if isinstance(part.actions, Choices):
            masks = None if legal is None else legal[None, part.outputs]
            pieces.append(encode_choices(part.actions, value, masks, part.name))
        else:
            pieces.append(BoxScale(part.actions).to_policy(value, np.float64))
    return actions.join(pieces)
