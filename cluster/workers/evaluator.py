"""The evaluator: plays episodes beside training. It keeps nothing from one evaluation to the next."""

import logging

from covey.actors.evaluation import Outcomes, Played, play, summarize
from covey.actors.opponents import Contestant
from covey.actors.rendering import render_gif
from covey.cluster.planning.experiment import Experiment
from covey.cluster.workers.reports import EvaluatorReport
from covey.common.seeding import Globals, derive_seed
from covey.common.state import Columns
from covey.learners.trained import opponent_for

log = logging.getLogger("covey")


class EvaluatorWorker:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._films = experiment, experiment.run.eval_video
        self._recipe, self._seed = experiment.evaluation_recipe, derive_seed(experiment.run.seed, "evaluator")
        with Globals(0).active():
            self._policy = experiment.algorithm.policy(experiment.spaces).eval()

    def play_share(self, weights: Columns, part: int, parts: int) -> tuple[None, Played | None]:
        """As the payload. It is None if the episodes might go another way among the rest, or have failed."""
        played, generators = self._play(weights, (part, parts))
        return None, None if generators.has_drawn else played

    def evaluate(self, weights: Columns, *shares: Played | None) -> EvaluatorReport:
        """A failure here costs the one result, since evaluation must never change how a run ends."""
        parts = [share for share in shares if share] if shares and all(shares) else []
        if not parts:
            if not (whole := self._play(weights, (0, 1))[0]):
                return EvaluatorReport({})
            parts = [whole]
        result, video = summarize(parts), self._film() if self._films else None
        if result.capped:
            log.info("%d evaluation episodes were cut short at eval_max_steps.", result.capped)
        scores = {
            "episodic_return": result.mean_return,
            "return_std": result.std_return,
            "episodic_length": result.mean_length,
        }
        if result.outcomes:
            scores |= Outcomes(*map(sum, zip(*result.outcomes.values(), strict=True))).rates()
        for seat, outcomes in result.outcomes.items() if len(result.outcomes) > 1 else ():
            scores |= {f"{name}/{seat}": rate for name, rate in outcomes.rates().items()}
        return EvaluatorReport(
            result.metrics | {f"eval/{name}": score for name, score in scores.items()}, video
        )

    def _opponent(self) -> Contestant | None:
        experiment = self._experiment
        return opponent_for(
            self._policy, self._recipe, experiment.run.eval_opponent, experiment.eval_opponent
        )

    def _play(self, weights: Columns, share: tuple[int, int]) -> tuple[Played | None, Globals]:
        run, generators = self._experiment.run, Globals(self._seed, self._experiment.run.actor_threads)
        self._policy.set_weights(weights)
        try:
            with generators.active():
                opponent = self._opponent()
            generators.mark()
            with generators.active():
                return play(
                    self._policy,
                    self._recipe,
                    run.eval_episodes,
                    self._seed,
                    run.eval_max_steps,
                    self._experiment.metrics,
                    run.eval_stochastic,
                    run.eval_envs,
                    opponent=opponent,
                    share=share,
                ), generators
        except Exception:
            outcome = "is played again as a whole" if share[1] > 1 else "has no result"
            log.warning("An evaluation failed, and %s.", outcome, exc_info=True)
            return None, generators

    def _film(self) -> bytes | None:
        run = self._experiment.run
        try:
            with Globals(self._seed, run.actor_threads).active():
                return render_gif(
                    self._policy,
                    self._recipe,
                    self._seed,
                    run.eval_max_steps,
                    run.eval_stochastic,
                    self._opponent(),
                )
        except Exception as error:
            log.warning("There will be no videos: %s", error)
            self._films = False
            return None
