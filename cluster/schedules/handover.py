"""Which policy a run hands over at the end of its budget: the last, unless the best is clearly better.

The best has the highest of many noisy scores, so those cannot decide. The two play fresh episodes instead.
"""

import logging
import math
import statistics
from collections.abc import Callable
from dataclasses import replace

from covey.actors.envs.agents.roster import SELF
from covey.cluster.planning.experiment import Experiment
from covey.cluster.schedules.judging import LEAST_BATCH, MOST_TO_COMPARE, EvaluationFailed, clears
from covey.cluster.schedules.schedule import Schedule
from covey.cluster.schedules.standings import CLOSE, Candidate
from covey.cluster.workers.episodes import Episodes
from covey.cluster.workers.fleet import Fleet
from covey.learners.team.settings import Team

log = logging.getLogger("covey")

Play = Callable[[Candidate, tuple[str | int, ...]], Episodes]
"""Plays a batch of episodes, whose seeds follow from the name."""


def prefers_best(experiment: Experiment, fleet: Fleet, schedule: Schedule) -> bool:
    """Call once every evaluation has been read."""
    run, counters, evaluations = experiment.run, schedule.counters, schedule.evaluations
    best = evaluations.best
    if best is None or best.steps == counters.steps or evaluations.passed or not run.eval_every:
        return False
    # Where a policy's rivals learn too, a high score may mean weak rivals, or play that is easy to exploit.
    if run.single_instance or run.opponent == SELF or isinstance(experiment.algorithm, Team):
        return False
    samples = evaluations.standings.ledger.stochastic
    last = Candidate(counters.rounds, counters.steps, schedule.in_flight.weights[-1], stochastic=samples)
    return beats(replace(best, weights=fleet.runtime.put(best.weights)), last, evaluations.play)


def beats(best: Candidate, last: Candidate, play: Play) -> bool:
    """Both play the same seeds, so that luck with those cancels out."""
    earned: list[float] = []
    against: list[float] = []
    is_better = None
    while is_better is None:
        stream = ("handover", last.steps, len(earned))
        try:
            earned += play(best, stream).returns
            against += play(last, stream).returns
        except EvaluationFailed as failure:
            log.warning("The last policy could not be compared with the best, and so stays: %s", failure)
            return False
        gains = [own - other for own, other in zip(earned, against, strict=True)]
        is_better = clears(gains, math.ulp(0), CLOSE, LEAST_BATCH, MOST_TO_COMPARE)
    if is_better:
        log.info(
            "The run hands over the policy of step %s: in %d fresh episodes it earned %.4g, the last %.4g.",
            *(f"{best.steps:,}", len(earned), statistics.mean(earned), statistics.mean(against)),
        )
    return is_better
