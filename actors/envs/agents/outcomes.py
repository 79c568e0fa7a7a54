"""How a game went for the side that learns."""

from collections.abc import Sequence
from typing import NamedTuple

from covey.actors.envs.agents.games import Ledger
from covey.actors.envs.agents.roster import Roster


class Outcome(NamedTuple):
    """Of one game, for the learning side."""

    game: int
    seat: str
    mean_return: float
    mean_length: float
    score: float | None
    """1 for a win, 0.5 for a draw and 0 for a loss. None without an opponent."""
    against_snapshot: bool
    by_policy: tuple[tuple[str, float], ...] = ()
    """If several learn, the mean return of each one's agents that played. Their mean is `mean_return`."""
    has_joined: bool = True
    """False if the game went by without any agent of this side."""


def outcome_of(
    index: int, ledger: Ledger, roster: Roster, learning: tuple[int, ...], against_pool: bool
) -> Outcome:
    """Of that env's game as it stands, in which the seats `learning` are learned from."""
    side = roster.side_of(learning, against_pool)
    present = [seat for seat in range(len(roster.agents)) if ledger.lengths[seat] or seat in ledger.left]
    own = [seat for seat in learning if seat in present] or list(learning)
    ours = [ledger.returns[seat] for seat in side if seat in present] or [0.0]
    theirs = [ledger.returns[seat] for seat in present if seat not in side] or [0.0]
    lead = _mean(ours) - (max(theirs) if roster.is_each_for_itself else _mean(theirs))

    def per_episode(totals: Sequence[float], seats: Sequence[int]) -> float:
        episodes = len(seats) + sum(seat in seats for seat in ledger.comebacks)
        return sum(totals[seat] for seat in seats) / episodes

    by_policy = {
        name: per_episode(ledger.returns, played)
        for name, seats in roster.groups.items()
        if (played := [seat for seat in seats if seat in present and seat in side])
    }
    has_rival = roster.opponents or (against_pool and roster.groups)
    return Outcome(
        game=index,
        seat=roster.names[own[0]] if roster.team_size == 1 else "team",
        mean_return=_mean([*by_policy.values()]) if by_policy else per_episode(ledger.returns, own),
        mean_length=per_episode(ledger.lengths, own),
        score=(0.5 + (lead > 1e-9) / 2 - (lead < -1e-9) / 2) if has_rival else None,
        against_snapshot=against_pool,
        by_policy=tuple(by_policy.items()),
        has_joined=any(seat in present for seat in learning),
    )


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
