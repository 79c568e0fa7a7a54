"""Self-play's pool of policy snapshots, and the Elo ratings that its games give."""

from dataclasses import dataclass, field
from typing import Any

from covey.actors.collect.collector import LEARNING
from covey.actors.envs.agents.others import SNAPSHOT
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.workers.fleet import Fleet
from covey.cluster.workers.messages import ActorReport
from covey.common.metrics import Tally
from covey.common.seeding import derive_seed
from covey.common.state import Columns, State

ELO_PER_GAME = 4
MOST_GAMES_AT_ONCE = 64
"""More would carry a rating past the one that their score stands for."""


@dataclass(frozen=True)
class PolicySnapshot:
    steps: int
    elo: float
    weights: Columns

    def __deepcopy__(self, memo: Any) -> "PolicySnapshot":
        return self  # It never changes, and may be large.


@dataclass
class Pool:
    """Part of the driver's state. It is empty unless the run is self-play."""

    members: list[PolicySnapshot] = field(default_factory=list)
    elo: float = 0.0
    """Of the newest policy. The first has 0, and each member keeps the rating that it joined with."""

    @classmethod
    def of(cls, state: State | None) -> "Pool":
        return (
            cls([PolicySnapshot(**member) for member in state["members"]], state["elo"]) if state else cls()
        )

    def to_state(self) -> State:
        return {"members": [vars(member) for member in self.members], "elo": self.elo}


class SelfPlay:
    """Keeps a pool for a schedule. In any other run it does nothing."""

    def __init__(self, run: RunConfig, fleet: Fleet, pool: Pool) -> None:
        self._run, self._fleet, self._pool = run, fleet, pool
        self._size = run.self_play_pool or 0
        self._payloads: dict[int, Any] = {}

    def draw(self, round_: int, actor: int) -> PolicySnapshot | None:
        """The snapshot that the actor plays against in this round."""
        members = self._pool.members
        if not (self._size and members):
            return None
        return members[derive_seed(self._run.seed, "opponent", round_, actor) % len(members)]

    def weights(self, learning: Any, drawn: PolicySnapshot | None) -> dict[str, Any]:
        """The payloads by policy id. A snapshot is put into the object store once."""
        if drawn and drawn.steps not in self._payloads:
            self._payloads[drawn.steps] = self._fleet.runtime.put(drawn.weights)
        return {LEARNING: learning} | ({SNAPSHOT: self._payloads[drawn.steps]} if drawn else {})

    def rate(self, drawn: PolicySnapshot | None, report: ActorReport, tally: Tally) -> None:
        if drawn is None:
            return
        pool, (score, games) = self._pool, report.against_snapshot
        if games:
            expected = 1 / (1 + 10 ** ((drawn.elo - pool.elo) / 400))
            pool.elo += ELO_PER_GAME * min(games, MOST_GAMES_AT_ONCE) * (score / games - expected)
        tally["charts/elo"] = (pool.elo, 1)

    def offer(self, steps: int, weights: Any) -> None:
        """The policy that has just played joins, if that is due. From a full pool, a random one leaves."""
        members, every = self._pool.members, self._run.self_play_every
        if not (self._size and every) or (members and steps // every == members[-1].steps // every):
            return
        while len(members) >= self._size:
            gone = members.pop(derive_seed(self._run.seed, "pool", steps) % len(members))
            self._payloads.pop(gone.steps, None)
        own = {name: tensor.copy() for name, tensor in self._fleet.fetch(weights).items()}
        members.append(PolicySnapshot(steps, self._pool.elo, own))
