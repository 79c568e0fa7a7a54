"""The evaluator: plays episodes beside training. It keeps nothing from one evaluation to the next."""

import logging

from covey.actors.evaluation import Outcomes, run_episodes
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
        self._recipe = experiment.evaluation_recipe
        with Globals(0).active():
            self._policy = experiment.algorithm.policy(experiment.spaces).eval()

    def evaluate(self, weights: Columns) -> EvaluatorReport:
        """A failure here costs the one result, since evaluation must never change how a run ends."""
        experiment, run = self._experiment, self._experiment.run
        seed = derive_seed(run.seed, "evaluator")
        self._policy.set_weights(weights)
        with Globals(seed, run.actor_threads).active():
            try:
                opponent = opponent_for(
                    self._policy, self._recipe, run.eval_opponent, experiment.eval_opponent
                )
                result = run_episodes(
                    self._policy,
                    self._recipe,
                    run.eval_episodes,
                    seed,
                    run.eval_max_steps,
                    experiment.metrics,
                    run.eval_stochastic,
                    run.eval_envs,
                    opponent=opponent,
                )
            except Exception:
                log.warning("An evaluation failed, and has no result.", exc_info=True)
                return EvaluatorReport({})
            video = self._film(seed, opponent) if self._films else None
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

    def _film(self, seed: int, opponent: Contestant | None) -> bytes | None:
        run = self._experiment.run
        try:
            return render_gif(
                self._policy, self._recipe, seed, run.eval_max_steps, run.eval_stochastic, opponent
            )
        except Exception as error:
            log.warning("There will be no videos: %s", error)
            self._films = False
            return None
