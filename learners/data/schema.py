"""The columns of recorded experience, under RLlib's names, and what a recording says about itself."""

import json
import math
from collections.abc import Collection
from typing import Any

from pydantic import Field

from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError, suggest
from covey.migrations import NEWEST, Stored, parse_stored

FORMAT = NEWEST["recording"]
METADATA_KEY = b"covey"
MINARI = "minari:"
"""The prefix of a Minari dataset's id."""

OBS, NEW_OBS, ACTIONS, REWARDS = "obs", "new_obs", "actions", "rewards"
TERMINATEDS, TRUNCATEDS, EPISODE = "terminateds", "truncateds", "eps_id"
REQUIRED = (OBS, NEW_OBS, ACTIONS, REWARDS, TERMINATEDS, TRUNCATEDS, EPISODE)

STEP, LOG_PROB, UNCLIPPED = "t", "action_logp", "unclipped_actions"
MASKS, NEW_MASKS = "action_mask", "new_action_mask"
COLUMNS = (*REQUIRED, STEP, LOG_PROB, UNCLIPPED, MASKS, NEW_MASKS)

NEXT = "next:"
"""The prefix of an input's name for its value after the step."""

NOT_NUMBERS = (
    "holds text or bytes, not numbers. Covey never unpickles data; have RLlib record with "
    "output_compress_columns=[] and output_write_episodes=False"
)


class Recording(Stored):
    """In the file's metadata. Tools that rewrite a file may drop it, so no value depends on it."""

    format: int
    spaces: dict[str, Any]
    env: str
    env_args: dict[str, Any]
    is_atari: bool
    """Whether learning clips the rewards by default. The recorded ones are never clipped."""
    env_entry_point: str | None = None
    wrappers: list[str] = Field(default=[])
    action_mask_from: str = "info"
    agents: list[str] = Field(default=[])
    train_agents: list[str] = Field(default=[])
    agent_id: bool = False

    def to_metadata(self) -> dict[bytes, bytes]:
        return {METADATA_KEY: json.dumps(self.model_dump()).encode()}

    @classmethod
    def from_metadata(cls, metadata: dict[bytes, bytes] | None, where: str) -> "Recording | None":
        if not metadata or METADATA_KEY not in metadata:
            return None
        try:
            fields = json.loads(metadata[METADATA_KEY])
        except ValueError as error:
            raise ConfigError(f"The 'covey' metadata of {where} is not JSON: {error}.") from None
        return parse_stored(cls, "recording", fields, where)


def require_columns(names: Collection[str], needed: Collection[str], where: str) -> None:
    others = [str(name) for name in names if name not in COLUMNS]
    for name in needed:
        if name not in names:
            raise ConfigError(
                f"{where} has no column '{name}'.{suggest(name, others).replace('Did you mean', 'Is it')} "
                f"Each step needs {', '.join(needed)}."
            )


def rows_per_batch(spaces: Spaces) -> int:
    """How many transitions are read or written at once. It depends on the spaces alone."""
    values = sum(math.prod(part.shape) for part in spaces.parts.values()) + spaces.actions.size
    return max(1, min(4_096, 2**21 // values))
