"""Evaluation during training, and the best policy so far."""

import collections
import logging
from dataclasses import dataclass, field, replace
from typing import Any

from covey.actors.envs.backends.step import Crash
from covey.cluster.planning.experiment import Experiment
from covey.cluster.schedules.counters import EnvErrors
from covey.cluster.schedules.judging import (
    EvaluationFailed,
    Judge,
    Playing,
    Training,
    Verdict,
)
from covey.cluster.schedules.standings import Candidate, Standings, is_close_to
from covey.cluster.workers.building import build_evaluator
from covey.cluster.workers.episodes import RETURN_TAG as RETURN_TAG
from covey.cluster.workers.episodes import Episodes, Request
from covey.cluster.workers.fleet import Fleet, Task
from covey.cluster.workers.runtime import WorkerLost
from covey.common.metrics import Tally
from covey.learners.team.settings import Team

log = logging.getLogger("covey")

MAX_LOST_IN_A_ROW = 2


@dataclass
class _Job:
    candidate: Candidate
    playing: Playing[Verdict]
    request: Request
    round: int
    """The round from which its result is awaited."""
    tasks: list[Task] = field(default_factory=list)
    """One for each slice, and a last one that joins them. Empty once the evaluator is lost for good."""

    @property
    def is_estimate(self) -> bool:
        return self.candidate.score is not None

    def go_on_with(self, request: Request) -> None:
        """A judgement plays one request a round. An estimate must not hold up the judgements behind it."""
        self.request, self.round = request, self.round + (not self.is_estimate)


class Evaluations:
    def __init__(self, experiment: Experiment, fleet: Fleet, lag: int | None) -> None:
        """A result is read `lag` rounds after it was asked for, however long that takes.

        Without a lag it is read as soon as it is there, and a lost evaluator is replaced with no rollback.
        """
        self._experiment, self._run, self._fleet = experiment, experiment.run, fleet
        self._is_by_training = bool(self._run.single_instance)
        """Whether the actor's own episodes give the scores. They are there at once."""
        self._lag = 0 if self._is_by_training else lag
        self._judge, self._errors, self._kept = Judge(self._run), EnvErrors(), Standings()
        self._jobs: collections.deque[_Job] = collections.deque()
        self._estimated: int | None = None
        """The steps of the last best policy that was sent to play fresh episodes."""
        self.best: Candidate | None = None
        self.passed = False
        """Whether `best` has reached `stop_at_return`."""
        self.hands_over_best: bool | None = None
        """Whether the run ends with `best` in place of its last policy. None until the budget is spent."""
        self.failure = ""
        """Why the last evaluation to fail did."""

    @property
    def pending(self) -> list[Candidate]:
        return [job.candidate for job in self._jobs if not job.is_estimate]

    @property
    def standings(self) -> Standings:
        pending, errors = tuple(self.pending), dict(self._errors.counts)
        return replace(
            self._kept, pending=pending, best=self.best, ledger=self._judge.ledger, eval_env_errors=errors
        )

    def restore(self, saved: Standings, round_: int) -> None:
        self._kept, self.best, self._judge.ledger = (
            replace(saved, pending=(), best=None),
            saved.best,
            saved.ledger,
        )
        self._errors = EnvErrors(dict(saved.eval_env_errors))
        if self._is_by_training:
            return
        unranked = [saved.best] if saved.best and saved.best.score is None else []
        # A later checkpoint may have found that one both best and pending.
        for candidate in {one.steps: one for one in [*unranked, *saved.pending]}.values():
            self._begin(replace(candidate, weights=self._fleet.runtime.put(candidate.weights)))
        if self.best and self.best.estimate is None:
            self.estimate_best(round_)

    def note_training(self, tally: Tally) -> None:
        """An actor's tally, as soon as it has acted: when a round is settled depends on the checkpoints."""
        earned, lasted = tally.get("charts/episodic_return"), tally.get("charts/episodic_length")
        if isinstance(earned, tuple) and isinstance(lasted, tuple):
            before = self._kept.totals
            totals = (before[0] + earned[0], before[1] + lasted[0], before[2] + earned[1])
            self._kept = replace(self._kept, totals=totals)

    def submit(self, round_: int, steps: int, weights: Any) -> None:
        earned, length, count = self._kept.totals
        if count:
            self._kept = replace(
                self._kept, training=Training(earned / count, length / count), totals=(0, 0, 0)
            )
        self._begin(Candidate(round_, steps, weights, self._kept.training))

    def estimate_best(self, round_: int) -> None:
        """Have the best policy play fresh episodes, unless it has."""
        best = None if self._is_by_training else self.best
        if best and best.score is not None and not best.is_fresh and best.steps != self._estimated:
            self._estimated = best.steps
            self._begin(replace(best, round=round_, weights=self._fleet.runtime.put(best.weights)))

    def start_evaluators(self) -> None:
        """Those that have yet to start. Nobody waits for them."""
        for evaluator in self._fleet.add_evaluators():
            evaluator.setup_tasks.append(build_evaluator(self._experiment, self._fleet, evaluator))

    def _begin(self, candidate: Candidate) -> None:
        if self._is_by_training:
            playing, asking = (
                self._judge.by_training(),
                self._fleet.submit(self._fleet.actors[0], "recent_episodes"),
            )
            self._jobs.append(_Job(candidate, playing, next(playing), candidate.round, [asking]))
        elif self._fleet.evaluators:
            self.start_evaluators()
            playing = (
                self._judge.judge(candidate.steps, candidate.training)
                if candidate.score is None
                else self._judge.estimate(candidate.steps, candidate.stochastic)
            )
            self._jobs.append(job := _Job(candidate, playing, next(playing), candidate.round))
            self._send(job)

    def _send(self, job: _Job) -> None:
        job.tasks = self._tasks(job.candidate.weights, job.request)

    def _tasks(self, *given: Any) -> list[Task]:
        fleet = self._fleet
        if fleet.evaluations_lost >= MAX_LOST_IN_A_ROW:
            return []
        evaluators = fleet.having("evaluator")
        slices = [
            fleet.submit(one, "play_slice", *given, one.index, len(evaluators), payloads=1)
            for one in (evaluators if len(evaluators) > 1 else [])
        ]
        return [
            *slices,
            fleet.submit(evaluators[0], "evaluate", *given, *(one.payloads[0] for one in slices)),
        ]

    def play(self, candidate: Candidate, stream: tuple[str | int, ...]) -> Episodes:
        """A batch of episodes, for which it waits. Call it while no evaluation is under way."""
        self.start_evaluators()
        request = Request(self._run.eval_episodes, self._judge.max_steps, candidate.stochastic, stream)
        result = self._result(self._tasks(candidate.weights, request), request, candidate.round)
        if isinstance(result, str):
            raise EvaluationFailed(result)
        return result

    @property
    def is_behind(self) -> bool:
        """Whether an evaluation that is due should be left out."""
        return self._lag is None and len(self.pending) >= 2

    def _is_ready(self, job: _Job, round_: int) -> bool:
        if self._lag is not None:
            return job.round + self._lag <= round_
        return not job.tasks or bool(self._fleet.ended(job.tasks[-1:], wait=False))

    def _wait_for(self, task: Task) -> Any:
        if self._lag is None:
            return self._fleet.result_of_ended(*self._fleet.ended([task], wait=True))
        self._fleet.await_setup(task.member)
        return self._fleet.result(task)

    def require_few_env_errors(self) -> None:
        """Call once training is done and saved, since an evaluation must not cost any training."""
        harm = "the scores leave out what leads there, though training is done and saved"
        self._errors.require_rare(self._kept.eval_episodes, self._run.max_env_error_rate, True, harm)

    def _result(self, tasks: list[Task], request: Request, round_: int) -> Episodes | str:
        """The episodes, or why there are none."""
        fleet = self._fleet
        if not tasks:
            return "the evaluator was lost again and again. If it is slow, raise round_timeout"
        try:
            result: Episodes | Crash = [self._wait_for(task) for task in tasks][-1]
        except WorkerLost as lost:
            if tasks[-1].member in fleet.members:
                fleet.evaluations_lost += 1
                if fleet.evaluations_lost == MAX_LOST_IN_A_ROW:
                    log.warning(
                        "Training goes on without evaluation: again %s. If it is slow, raise round_timeout.",
                        lost,
                    )
                if self._lag is not None:
                    raise
                successor = fleet.replace(tasks[-1].member, lost)
                successor.setup_tasks.append(build_evaluator(self._experiment, fleet, successor))
            return str(lost)
        fleet.evaluations_lost = 0
        # An error ends the evaluation, so only its first batch is then sure to have begun.
        begun = (
            min(request.episodes, self._run.eval_envs) if isinstance(result, Crash) else len(result.returns)
        )
        self._kept = replace(self._kept, eval_episodes=self._kept.eval_episodes + begun)
        if isinstance(result, Crash):
            self._errors.add([result], round_)
            return result.message
        return result

    def read(self, round_: int | None) -> list[tuple[int, Episodes]]:
        """The results that are due in that round, or all, with their steps. Any after a pass are dropped."""
        results = []
        while self._jobs:
            job = self._jobs[0]
            if not (self.passed or round_ is None or self._is_ready(job, round_)):
                break
            verdict = self._advance(job, self._result(job.tasks, job.request, job.round))
            if verdict and job.is_estimate:
                self._note_estimate(job.candidate, verdict.episodes)
            elif verdict:
                results.append((job.candidate.steps, verdict.episodes))
                self._rank(job.candidate, verdict)
                self._rank_members(job.candidate, verdict.episodes)
                if self.best and self.best.estimate is None and round_ is not None:
                    self.estimate_best(round_)
        return results

    def _advance(self, job: _Job, result: Episodes | str) -> Verdict | None:
        """Sends the first job's next request, or else removes it."""
        if self.passed:
            self._jobs.popleft()
            return None
        try:
            if isinstance(result, str):
                self.failure = result
                job.go_on_with(job.playing.throw(EvaluationFailed(result)))
            elif result.cut and job.request.max_steps < self._judge.max_steps:
                # Since it was submitted, episodes have turned out to be longer.
                job.request = replace(job.request, max_steps=self._judge.max_steps)
            else:
                job.go_on_with(job.playing.send(result))
        except StopIteration as end:
            self._jobs.popleft()
            verdict: Verdict = end.value
            return verdict
        except EvaluationFailed:
            self._jobs.popleft()
            self._judge.note_failure()
            self._estimated = None if job.is_estimate else self._estimated
            return None
        self._send(job)
        return None

    def _note_estimate(self, candidate: Candidate, fresh: Episodes) -> None:
        if self.best and self.best.steps == candidate.steps:
            self.best = replace(self.best, estimate=fresh.mean, is_fresh=True, is_cut=bool(fresh.cut))

    def _rank_members(self, candidate: Candidate, played: Episodes) -> None:
        team, bests = self._experiment.algorithm, dict(self._kept.bests)
        for place, member in enumerate(team.members if isinstance(team, Team) else ()):
            score = played.extras.get(f"{RETURN_TAG}/{member.name}")
            if score is not None and score >= bests.get(member.name, {"score": score})["score"]:
                weights = self._fleet.fetch(candidate.weights)
                own = {key: one.copy() for key, one in weights.items() if key.startswith(f"members.{place}.")}
                bests[member.name] = {"steps": candidate.steps, "score": score, "weights": own}
        self._kept = replace(self._kept, bests=bests)

    def _rank(self, candidate: Candidate, verdict: Verdict) -> None:
        played, former, self.passed = verdict.episodes, self.best, verdict.passed
        if former is None or former.score is None or self.passed:
            is_better, is_close = True, False
        elif self._is_by_training:  # The part of an episode says nothing against whole ones.
            is_better, is_close = former.is_cut or (not played.cut and played.mean >= former.score), False
        else:
            is_better, is_close = played.mean >= former.score, is_close_to(played, former)
        if is_better:
            self.best = replace(
                candidate,
                # Fetched now: a payload can be lost with the node that holds it.
                weights={name: part.copy() for name, part in self._fleet.fetch(candidate.weights).items()},
                stochastic=verdict.stochastic,
                score=played.mean,
                returns=played.returns,
                estimate=None if is_close else played.mean,
                is_fresh=self.passed,
                is_cut=bool(played.cut),
            )
        elif former and is_close and not former.is_fresh:
            self.best = replace(former, estimate=None)
