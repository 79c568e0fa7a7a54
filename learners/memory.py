"""The settings of a policy's memory, which the built-in algorithms share."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, field_validator

from covey.actors.spaces import Spaces
from covey.common import references
from covey.common.errors import ConfigError, suggest
from covey.common.settings import FIXED, Count, Trait, having
from covey.learners.algorithm import Algorithm, still_holds

if TYPE_CHECKING:
    from covey.actors.policies.policy import Architecture

CELLS = ("gru", "lstm")
NEEDS_MEMORY = Trait("It has no effect without memory.")


class MemorySettings(Algorithm):
    """An algorithm that takes `memory`. Its `architecture` then has towers with a recurrent cell."""

    supports_memory: ClassVar[bool] = False
    """Whether its policy, adder and learner do. A subclass with one of its own has to say so again."""

    memory: Annotated[Any, FIXED] = None
    """A recurrent cell after the network: gru, lstm, or your own as file.py:Name."""
    memory_size: Annotated[Count, Field(ge=1, le=4_096), FIXED, NEEDS_MEMORY] = 64
    """The width of the cell."""
    feed_previous: Annotated[bool, FIXED, NEEDS_MEMORY] = False
    """Also give the cell the previous action and reward."""
    sequence_length: Annotated[Count, Field(ge=1, le=10_000), NEEDS_MEMORY] = 32
    """Steps that the learner unrolls the cell over. No gradient reaches further back."""

    @field_validator("memory", mode="before")
    @classmethod
    def _read_none(cls, cell: Any) -> Any:
        """So that a flag can say it, and a sweep can compare with it."""
        return None if _says_none(cell) and cls.model_fields["memory"].annotation is not str else cell

    @property
    def has_memory(self) -> bool:
        return cell_of(self) is not None

    def previous_size(self, spaces: Spaces) -> int:
        """How many columns at the end of the memory hold the previous action and reward."""
        return spaces.actions.size + 1 if self.feed_previous else 0

    def unused(self) -> dict[str, str]:
        if self.has_memory:
            return super().unused()
        return super().unused() | dict.fromkeys(having(type(self), NEEDS_MEMORY), "without memory")

    def architecture(self, spaces: Spaces) -> Architecture:
        from covey.actors.policies.memory.core import Recurrence

        cell = cell_factory(self)
        if cell is not None and self.own_logits:
            raise ConfigError("With own_logits no cell can follow the network. Leave out that or memory.")
        recurrence = None if cell is None else Recurrence(cell, self.memory_size, self.feed_previous)
        return replace(super().architecture(spaces), recurrence=recurrence)


def _says_none(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower() == "none"


def cell_of(algorithm: Algorithm) -> Any:
    """Its `memory` setting, or None if it has no memory."""
    if not isinstance(algorithm, MemorySettings):
        return None
    # A subclass may have a number of that name, such as the size of a buffer.
    is_number = type(algorithm).model_fields["memory"].annotation in (int, float)
    return None if is_number or _says_none(algorithm.memory) else algorithm.memory


def cell_factory(algorithm: Algorithm) -> Any:
    """One of `CELLS`, what makes the user's cell, or None."""
    cell = cell_of(algorithm)
    if cell is None:
        return None
    kind, parts = type(algorithm), {"policy", "adder", "learner", "replay"}
    if not (still_holds(kind, "supports_memory", parts) and getattr(kind, "supports_memory", False)):
        raise ConfigError(
            f"{kind.__name__} has a policy, adder, learner or replay of its own, which may not work with "
            "memory. Leave memory out, or if they do, set the class variable supports_memory = True."
        )
    if references.is_unsaved(cell):
        raise ConfigError(f"This run's memory has no import reference: {cell}. Pass it again, as memory=.")
    if isinstance(cell, str) and ":" not in cell:
        if (name := cell.strip().lower()) in CELLS:
            return name
        raise ConfigError(
            f"There is no memory '{cell}'.{suggest(name, CELLS)} Choose gru or lstm, or name your own cell "
            "as file.py:Name."
        )
    factory = references.load(cell) if isinstance(cell, str) else cell
    if not callable(factory) or (not isinstance(factory, type) and hasattr(factory, "state_dict")):
        raise ConfigError(
            "memory must be gru, lstm, or a class or function that takes the widths of the input and the "
            "output, and gives a cell."
        )
    return factory
