"""Which episodes a policy plays to be judged, and what follows from them.

Every policy first plays the same few episodes. It plays more only where those leave something open: whether
its episodes end, whether it is better when it samples, and whether it has reached `stop_at_return`. A
judgement is a generator, which yields requests and is sent their episodes. Its course follows from the seed,
so one that a checkpoint finds unfinished is simply begun again.
"""

import logging
import math
import statistics
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from covey.actors.episode_limits import FIRST_LIMIT, LAST_LIMIT
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.workers.episodes import Episodes, Request, joined

log = logging.getLogger("covey")

LEAST_BATCH = 10
TRIES_AT_THE_END = 3
CLEARLY = 3.0
"""In standard errors."""
MOST_TO_COMPARE = 50
LEAST_TO_PASS, MOST_TO_PASS = 30, 300
FIRST_RISK = 0.005
"""The chance that a look at the first candidate passes it by luck. The nth candidate gets an nth of that."""

T = TypeVar("T")
Playing = Generator[Request, Episodes, T]


class EvaluationFailed(Exception):
    """Is thrown into a judgement, in place of the episodes."""


class Training(NamedTuple):
    """The means of the latest training episodes, whose actions were sampled."""

    mean_return: float
    mean_length: float


class Verdict(NamedTuple):
    episodes: Episodes
    stochastic: bool
    passed: bool = False


@dataclass
class Ledger:
    """What one judgement hands on to the next."""

    stochastic: bool = False
    """Whether the last policy was better when it sampled."""
    doubts: int = 0
    """For how many policies in a row training has earned more than greedy play."""
    rejected: int = 0
    """How many have reached `stop_at_return`, but not on fresh episodes."""
    max_steps: int = 0
    """What the episodes that have ended call for."""
    is_endless: bool = False
    """Whether an episode has been waited for in vain."""
    failures: int = 0


def clears(values: Sequence[float], bar: float, errors: float, least: int, most: int) -> bool | None:
    """Whether their mean is that many standard errors above `bar`. None if more values may yet show it."""
    lead = statistics.mean(values) - bar
    margin = errors * statistics.stdev(values) if len(values) > 1 else 0.0
    if lead < margin / math.sqrt(max(most, len(values))):
        return False
    return True if len(values) >= least and lead >= margin / math.sqrt(len(values)) else None


class Judge:
    """Many judgements may have made their first request, but only one at a time goes on from there."""

    def __init__(self, run: RunConfig) -> None:
        self._run, self._batch = run, max(run.eval_episodes, LEAST_BATCH)
        self.ledger = Ledger()
        """It is replaced when a judgement ends, and never changed in place."""

    @property
    def max_steps(self) -> int:
        return self._limit(self.ledger)

    def _limit(self, ledger: Ledger) -> int:
        return self._run.eval_max_steps or max(FIRST_LIMIT, ledger.max_steps)

    def note_failure(self) -> None:
        self.ledger = replace(self.ledger, failures=self.ledger.failures + 1)

    def judge(self, steps: int, training: Training | None) -> Playing[Verdict]:
        run, is_last = self._run, steps >= self._run.steps
        request, played = yield from self._first(TRIES_AT_THE_END if is_last else 1)
        ledger, verdict = replace(self.ledger), Verdict(played, request.stochastic)
        try:
            if played.cut and run.eval_max_steps is None and _may_end(played, ledger, training, is_last):
                played = yield from self._to_the_end(request, played, ledger)
                verdict = Verdict(played, request.stochastic)
            request = replace(request, max_steps=self._limit(ledger))
            if run.eval_stochastic is None and _may_sample(played, ledger, training, is_last):
                verdict = yield from self._better_way(request, played, steps)
            target, played = run.stop_at_return, verdict.episodes
            if target is not None and not played.cut and played.mean >= target:
                request = replace(request, stochastic=verdict.stochastic)
                verdict = yield from self._confirmed(request, steps, target, ledger)
                verdict = verdict._replace(episodes=replace(verdict.episodes, video=played.video))
        except EvaluationFailed:  # What has been played still holds.
            ledger.failures += 1
        self._announce(steps, verdict)
        self.ledger = replace(ledger, stochastic=verdict.stochastic)
        return verdict

    def by_training(self) -> Playing[Verdict]:
        """Where no env can be spared, the latest training episodes are all that there is to go by."""
        run = self._run
        played = yield Request(run.eval_episodes, self.max_steps, stochastic=True)
        is_enough = not played.cut and len(played.returns) >= run.eval_episodes
        passed = is_enough and run.stop_at_return is not None and played.mean >= run.stop_at_return
        return Verdict(played, bool(run.eval_stochastic), passed)

    def _announce(self, steps: int, verdict: Verdict) -> None:
        policy = f"The policy of step {steps:,}"
        if cut := len(verdict.episodes.cut):
            advice = "If they never end, give the env a time limit. If they do, raise eval_max_steps."
            log.info("%s has no score, since %d of its episodes were cut short. %s", policy, cut, advice)
        if self._run.eval_stochastic is None and verdict.stochastic != self.ledger.stochastic:
            way = "is clearly better when it samples, so it does" if verdict.stochastic else "is greedy again"
            log.info("%s %s.", policy, way)

    def estimate(self, steps: int, stochastic: bool) -> Playing[Verdict]:
        """On episodes that have had no part in choosing the policy."""
        run, size, count = self._run, self._run.eval_episodes, 1
        if run.stop_at_return is not None:  # It will be held against the target, so it should be as sure.
            size, count = self._batch, math.ceil(LEAST_TO_PASS / self._batch)
        batches = []
        for index in range(count):
            batches.append((yield Request(size, self.max_steps, stochastic, ("best", steps, index))))
        return Verdict(joined(batches), stochastic)

    def _first(self, tries: int) -> Playing[tuple[Request, Episodes]]:
        run = self._run
        request = Request(run.eval_episodes, self.max_steps, bool(run.eval_stochastic), films=True)
        for attempt in range(1, tries):
            try:
                return request, (yield request)
            except EvaluationFailed:  # A flaky simulator should not leave the run without its score.
                request = replace(request, stream=("again", attempt))
        return request, (yield request)

    def _to_the_end(self, request: Request, played: Episodes, ledger: Ledger) -> Playing[Episodes]:
        # A worker that misses its deadline is lost, and a slice may have to be played twice.
        seconds = math.inf if self._run.inline else self._run.round_timeout / 3
        request = replace(request, max_steps=LAST_LIMIT)
        scout = yield replace(request, episodes=played.cut[0] + 1, seconds=seconds, films=False)
        if not scout.cut:
            played = yield request
            ended = (length for number, length in enumerate(played.lengths) if number not in played.cut)
            ledger.max_steps = min(LAST_LIMIT, max(ledger.max_steps, 2 * max(ended, default=0)))
        ledger.is_endless = bool(played.cut)
        return played

    def _better_way(self, request: Request, greedy: Episodes, steps: int) -> Playing[Verdict]:
        """Both ways play the same seeds, so that luck with those cancels out."""
        sampled = yield replace(request, stochastic=True)
        pair = greedy, sampled
        gains: list[float] = []
        while not pair[1].cut:
            gains += [after - before for before, after in zip(pair[0].returns, pair[1].returns, strict=True)]
            is_better = clears(gains, math.ulp(0), CLEARLY, LEAST_BATCH, MOST_TO_COMPARE)
            if is_better is not None:
                return Verdict(sampled if is_better else greedy, is_better)
            more = replace(request, episodes=self._batch, stream=("ways", steps, len(gains)), films=False)
            pair = (yield more), (yield replace(more, stochastic=True))
        return Verdict(greedy, False)

    def _confirmed(self, request: Request, steps: int, target: float, ledger: Ledger) -> Playing[Verdict]:
        """Each rejection raises the bar, or enough candidates would get one of them through by luck."""
        attempt, batches = ledger.rejected + 1, list[Episodes]()
        errors = -statistics.NormalDist().inv_cdf(FIRST_RISK / attempt)
        # A rare failure does not show in the spread until it has happened.
        least, passed = min(LEAST_TO_PASS * attempt, MOST_TO_PASS), None
        while passed is None:
            stream = ("pass", steps, len(batches))
            batches.append((yield replace(request, episodes=self._batch, stream=stream, films=False)))
            fresh = joined(batches)
            passed = not fresh.cut and clears(fresh.returns, target, errors, least, MOST_TO_PASS)
        if not passed:
            ledger.rejected = attempt
            log.debug("%d fresh episodes do not confirm the policy of step %d.", len(fresh.returns), steps)
        return Verdict(fresh, request.stochastic, passed)


def _may_end(played: Episodes, ledger: Ledger, training: Training | None, is_last: bool) -> bool:
    """Whether to wait for episodes that were cut short. That is dear if they never end."""
    if training is None:
        return not ledger.is_endless
    is_stuck = 10 * training.mean_length < FIRST_LIMIT and training.mean_return > played.mean
    return is_last or not (is_stuck or ledger.is_endless)


def _may_sample(greedy: Episodes, ledger: Ledger, training: Training | None, is_last: bool) -> bool:
    """Whether sampling is worth a try. Training may earn more for other reasons, so the tries grow rarer."""
    margin = 2 * greedy.error if math.isfinite(greedy.error) else 0.0
    ledger.doubts = ledger.doubts + 1 if training and training.mean_return > greedy.mean + margin else 0
    is_endless = bool(greedy.cut) and training is None
    return ledger.stochastic or ledger.doubts.bit_count() == 1 or (is_last and not is_endless)
