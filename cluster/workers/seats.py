"""An actor's part in a run with several agents: who plays the other seats, and how its games ended."""

import dataclasses
from collections.abc import Sequence

from covey.actors.envs.agents.backend import Outcome
from covey.actors.envs.agents.others import EARLIER, OPPONENT, TEAMMATE
from covey.actors.envs.agents.roster import SELF
from covey.actors.evaluation import Outcomes
from covey.actors.opponents import Contestant, Lineup
from covey.actors.policies.policy import Policy
from covey.cluster.planning.experiment import Experiment
from covey.cluster.workers.messages import ActorReport
from covey.common.state import Array, Columns
from covey.learners.trained import contestant_of


class OtherSeats:
    """Until the first weights come, the policy's own seats are played at random."""

    def __init__(self, experiment: Experiment, first_game: int = 0) -> None:
        """`first_game` is the actor's index of the first env that this process has."""
        run, roster = experiment.run, experiment.recipe.roster
        assert roster is not None
        self._run, self._team_size = run, roster.team_size
        self.lineup = Lineup(
            roster,
            1 - (run.self_play_newest or 0) if run.self_play_pool else 0,
            (first_game, experiment.envs_in_actor),
        )
        if experiment.opponent:
            self.lineup.roles[OPPONENT] = contestant_of(experiment.opponent)
        self._earlier = experiment.algorithm.policy(experiment.spaces).eval() if run.self_play_pool else None

    def fill(self, policy: Policy, earlier: Columns | None, epsilon: Array) -> None:
        """For one rollout. All explore as much as the learning agents do, so that their games are fair."""
        roles, agent_id, chance = self.lineup.roles, self._run.agent_id, epsilon[0, :: self._team_size]
        roles[TEAMMATE] = Contestant(policy, agent_id, chance)
        if self._run.opponent == SELF:
            roles[OPPONENT] = roles[EARLIER] = roles[TEAMMATE]
        if earlier is not None and self._earlier is not None:
            self._earlier.set_weights(earlier)
            roles[EARLIER] = Contestant(self._earlier, agent_id, chance)


def with_outcomes(report: ActorReport, outcomes: Sequence[Outcome]) -> ActorReport:
    scores = [outcome.score for outcome in outcomes if outcome.score is not None]
    rates = Outcomes.of(scores).rates() if scores else {}
    tally = {f"charts/{name}": (rate * len(scores), len(scores)) for name, rate in rates.items()}
    of_pool = [outcome.score or 0.0 for outcome in outcomes if outcome.against_earlier]
    return dataclasses.replace(
        report, tally=report.tally | tally, against_earlier=(sum(of_pool), len(of_pool))
    )
