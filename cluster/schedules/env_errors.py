"""Tells an env with a bug from a simulator that fails now and then, by how often one error recurs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from covey.actors.envs.step import Crash
from covey.common.errors import EnvError

CLEAR_COUNT, CLEAR_ROUNDS = 20, 3
"""Before the end of a run, fewer may be one outage, or bad luck."""


@dataclass
class EnvErrors:
    counts: dict[str, int] = field(default_factory=dict)
    """By kind of error. Checkpoints hold these."""
    _latest: dict[str, Crash] = field(default_factory=dict)
    _rounds: dict[str, set[int]] = field(default_factory=dict)

    def add(self, crashes: Iterable[Crash], round_: int) -> None:
        for crash in crashes:
            self.counts[crash.kind] = self.counts.get(crash.kind, 0) + 1
            self._latest[crash.kind] = crash
            if len(rounds := self._rounds.setdefault(crash.kind, set())) < CLEAR_ROUNDS:
                rounds.add(round_)

    def require_rare(
        self,
        episodes: int,
        rate: float,
        is_final: bool,
        harm: str = "the policy learns nothing of what leads there",
    ) -> None:
        """`episodes` counts those cut short too. An error from before a resume may have been mended since."""
        allowed = rate * episodes
        for kind, crash in self._latest.items():
            count = self.counts[kind]
            is_clear = (
                count >= max(CLEAR_COUNT, allowed + 4 * math.sqrt(allowed))
                and len(self._rounds[kind]) >= CLEAR_ROUNDS
            )
            if count > max(1, allowed) and (is_final or is_clear):
                raise EnvError(
                    f"The env raised the same error in {count:,} of {episodes:,} episodes, so {harm}. "
                    "Mend the env, or for a flaky simulator raise "
                    f"max_env_error_rate from {rate:g}, and resume. The last time was in {crash.where}:\n"
                    f"{crash.trace}"
                )
