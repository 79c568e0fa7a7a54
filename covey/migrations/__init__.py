"""The formats of stored files, and the one place where older ones are upgraded as they are read.

To change what is stored, raise its number in `NEWEST` (once between two releases) and add a function to
`_UPGRADES`. Those functions live in this package's modules, one for each kind of content. A key that is only
added to a learner's or an adder's state needs no function: see `with_new_keys`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from covey.common.errors import CheckpointError
from covey.common.state import State
from covey.migrations.envs import envs_from_1, envs_from_2
from covey.migrations.learners import learner_from_2
from covey.migrations.settings import policy_from_2

Part = Literal["manifest", "learner", "actor", "schedule", "shard", "policy", "recording"]

CHECKPOINT_FORMAT = 3
NEWEST: dict[Part, int] = {
    "manifest": CHECKPOINT_FORMAT,
    "learner": CHECKPOINT_FORMAT,
    "actor": CHECKPOINT_FORMAT,
    "schedule": CHECKPOINT_FORMAT,
    "shard": CHECKPOINT_FORMAT,
    "policy": 3,
    "recording": 1,
}


class NewerFormat(CheckpointError):
    """Not damage: falling back to an older checkpoint would throw a newer covey's work away."""


class Stored(BaseModel):
    """JSON that covey wrote, and checks field by field when it reads it."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)


StoredKind = TypeVar("StoredKind", bound=Stored)


def _manifest_from_1(fields: State) -> State:
    return {"lost_transitions": 0, "stale_transitions": 0, "sources": {}, **fields}


def _manifest_from_2(fields: State) -> State:
    """Covey 0.2.0 still called itself 0.1.0."""
    if fields["format"] != 2 or not isinstance(fields.get("platform"), dict):
        return fields
    return {**fields, "platform": fields["platform"] | {"covey": "0.2.0"}}


def _schedule_from_2(state: State) -> State:
    absent: State = {"best": None, "commands": [], "pool": None, "env_errors": {}, "ledger": {}}
    return absent | state


_UPGRADES: dict[tuple[Part, int], Callable[[State], State]] = {
    ("manifest", 1): _manifest_from_1,
    ("manifest", 2): _manifest_from_2,
    ("actor", 1): envs_from_1,
    ("actor", 2): envs_from_2,
    ("schedule", 2): _schedule_from_2,
    ("learner", 2): learner_from_2,
    ("policy", 2): policy_from_2,
}
"""By part and format, what turns it into the next format. Where there is none, nothing changed."""


def upgraded(part: Part, state: State, format: int) -> State:
    for older in range(format, NEWEST[part]):
        if upgrade := _UPGRADES.get((part, older)):
            state = upgrade(state)
    return state


def with_new_keys(saved: Any, fresh: Any, format: int) -> Any:
    """A state from a checkpoint of `format`, with the keys that were added since taken from `fresh`."""
    if format == CHECKPOINT_FORMAT or not (isinstance(saved, Mapping) and isinstance(fresh, Mapping)):
        return saved
    return {**fresh, **{key: with_new_keys(item, fresh.get(key), format) for key, item in saved.items()}}


def parse_stored(kind: type[StoredKind], part: Part, fields: Any, where: str) -> StoredKind:
    return checked(kind, upgraded_fields(part, fields, where), where)


def upgraded_fields(part: Part, fields: Any, where: str) -> Any:
    """For JSON that names its own format. That field stays the one it was written in."""
    format = fields.get("format") if isinstance(fields, dict) else None
    if not isinstance(format, int):  # `checked` says what is wrong.
        return fields
    if format > NEWEST[part]:
        raise NewerFormat(
            f"{where} has format {format}, and this covey reads up to {NEWEST[part]}. Upgrade covey."
        )
    return upgraded(part, fields, max(1, format))


def checked(kind: type[StoredKind], fields: Any, where: str) -> StoredKind:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            raise CheckpointError(f"{where} lacks the field '{field}'.") from None
        raise CheckpointError(
            f"In {where}, the field '{field}' is {problem['input']!r:.40}. {problem['msg']}."
        ) from None
