"""The policies that a run's evaluations rank, and what a checkpoint keeps of that."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from covey.cluster.schedules.judging import Ledger, Training
from covey.cluster.workers.episodes import Episodes
from covey.common.state import State

CLOSE = 2.0
"""In standard errors."""


@dataclass(frozen=True)
class Candidate:
    """A policy under evaluation, or the best so far."""

    round: int
    steps: int
    weights: Any
    training: Training | None = None
    stochastic: bool = False
    score: float | None = None
    """What it is ranked by. The highest of many noisy scores flatters its policy, so this is never shown."""
    returns: Sequence[float] = ()
    """Those that `score` is the mean of."""
    estimate: float | None = None
    """Its return, measured in a way that choosing it has not biased."""
    is_fresh: bool = False
    """Whether `estimate` has episodes of its own. If not, it is a score that had no close rival."""
    is_cut: bool = False
    """Whether an episode of `estimate` was cut short."""


@dataclass(frozen=True)
class Standings:
    """All that a checkpoint keeps of the evaluations."""

    pending: tuple[Candidate, ...] = ()
    best: Candidate | None = None
    task_since: int = 0
    """Scores up to this step were reported for another task, which a resume has changed."""
    ledger: Ledger = field(default_factory=Ledger)
    training: Training | None = None
    totals: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The return, the length and the number of the training episodes since the last evaluation began."""
    eval_episodes: int = 0
    """How many the evaluations have begun."""
    eval_env_errors: dict[str, int] = field(default_factory=dict)
    """How many of those raised, by kind of error."""
    bests: dict[str, State] = field(default_factory=dict)
    """If several policies learn: by name, the `steps`, `score` and `weights` with which each did best."""

    _PLAIN = ("task_since", "training", "totals", "eval_episodes", "eval_env_errors", "bests")

    def to_state(self) -> State:
        """Without the best policy's weights, which have a file of their own."""
        best = self.best and {name: value for name, value in vars(self.best).items() if name != "weights"}
        plain = {name: getattr(self, name) for name in self._PLAIN}
        return {
            "evaluating": list(map(vars, self.pending)),
            "best": best,
            "ledger": vars(self.ledger),
            **plain,
        }

    @classmethod
    def of(cls, state: State) -> "Standings":
        def typed(own: State) -> State:
            return {**own, "training": Training(*own["training"]) if own.get("training") else None}

        return cls(
            tuple(Candidate(**typed(one)) for one in state["evaluating"]),
            Candidate(**typed(state["best"])) if state["best"] else None,
            ledger=Ledger(**state["ledger"]),
            **typed({name: state[name] for name in cls._PLAIN if name in state}),
        )

    def for_another_task(self, steps: int) -> "Standings":
        """The best policy has to earn its place again."""
        best, ledger = self.best, Ledger(stochastic=self.ledger.stochastic)
        best = best and Candidate(best.round, best.steps, best.weights, best.training, best.stochastic)
        return replace(
            self, best=best, task_since=steps, ledger=ledger, eval_episodes=0, eval_env_errors={}, bests={}
        )


def is_close_to(played: Episodes, best: Candidate) -> bool:
    """Whether luck may have decided between the two, so that the winner's score is too high."""
    assert best.score is not None
    if not len(played.returns) == len(best.returns) > 1:
        return True
    # The two have mostly played the same seeds.
    gains = [after - before for before, after in zip(best.returns, played.returns, strict=True)]
    error = statistics.stdev(gains) / math.sqrt(len(gains))
    # A tie tells nothing new, so a score that fresh episodes have not borne out is still in doubt.
    is_doubted_tie = not any(gains) and best.estimate != best.score
    return is_doubted_tie or abs(played.mean - best.score) < CLOSE * error
