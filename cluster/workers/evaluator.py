"""The evaluator: plays episodes beside training. It keeps nothing from one evaluation to the next."""

import logging

from covey.actors.envs.backends.step import Crash
from covey.actors.evaluation import Outcomes, Played, play
from covey.actors.opponents import contestant_for
from covey.actors.rendering import render_video
from covey.actors.rivals import Rivals
from covey.cluster.planning.experiment import Experiment
from covey.cluster.workers.episodes import CUT_TAG, RETURN_TAG, Episodes, Request
from covey.common.seeding import Globals, derive_seed
from covey.common.state import Columns
from covey.learners.trained import rivals_of

log = logging.getLogger("covey")


class EvaluatorWorker:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._films = experiment, experiment.run.eval_video
        self._recipe = experiment.evaluation_recipe
        with Globals(0).active():
            self._policy = experiment.algorithm.policy(experiment.spaces).eval()

    def play_slice(
        self, weights: Columns, request: Request, part: int, parts: int
    ) -> tuple[None, Played | None]:
        """As the payload. It is None if the episodes might go another way among the rest, or have failed."""
        try:
            played, generators = self._play(weights, request, (part, parts))
        except Exception:
            log.warning("An evaluation failed, and is played again as a whole.", exc_info=True)
            return None, None
        return None, None if generators.has_drawn else played

    def evaluate(self, weights: Columns, request: Request, *slices: Played | None) -> Episodes | Crash:
        """The episodes, or what they raised. A failure here must not cost any training."""
        played = Played()
        for part in filter(None, slices):
            played.add(part)
        try:
            if not (slices and all(slices)):
                played, _ = self._play(weights, request, (0, 1))
        except Exception as error:
            log.warning("An evaluation failed, and has no result.", exc_info=True)
            return Crash.of(error, "an evaluation")
        result, rates = played.summary(), dict[str, float]()
        if result.outcomes:
            rates |= Outcomes(*map(sum, zip(*result.outcomes.values(), strict=True))).rates()
        for seat, outcomes in result.outcomes.items() if len(result.outcomes) > 1 else ():
            rates |= {f"{name}/{seat}": rate for name, rate in outcomes.rates().items()}
        return Episodes(
            result.returns,
            result.lengths,
            tuple(played.cut),
            result.metrics
            | {f"eval/{name}": rate for name, rate in rates.items()}
            | {
                f"{CUT_TAG if played.cut else RETURN_TAG}/{name}": own
                for name, own in result.policy_returns.items()
            },
            self._film(request) if self._films and request.films else None,
        )

    def _seed_of(self, request: Request) -> int:
        return derive_seed(self._experiment.run.seed, "evaluator", *request.stream)

    def _opponent(self) -> Rivals | None:
        if not (self._recipe.roster and (leagues := self._experiment.eval_opponent)):
            return None
        return rivals_of(leagues.names, leagues.members, contestant_for(self._policy, self._recipe.roster))

    def _play(self, weights: Columns, request: Request, piece: tuple[int, int]) -> tuple[Played, Globals]:
        run, seed = self._experiment.run, self._seed_of(request)
        generators = Globals(seed, run.actor_threads)
        self._policy.set_weights(weights)
        with generators.active():
            opponent = self._opponent()
        generators.mark()
        with generators.active():
            return play(
                self._policy,
                self._recipe,
                request.episodes,
                seed,
                request.max_steps,
                self._experiment.metrics,
                request.stochastic,
                run.eval_envs,
                opponent=opponent,
                piece=piece,
                seconds=request.seconds,
            ), generators

    def _film(self, request: Request) -> bytes | None:
        seed = self._seed_of(request)
        try:
            with Globals(seed, self._experiment.run.actor_threads).active():
                played = self._policy, self._recipe, seed, request.max_steps, request.stochastic
                return render_video(".gif", *played, self._opponent())
        except Exception as error:
            log.warning("There will be no videos: %s", error)
            self._films = False
            return None
