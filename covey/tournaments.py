"""Policies that all play one another, and their ratings."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.actors.envs.source import EnvLike
from covey.actors.evaluation import Outcomes
from covey.actors.scripted import Scripted
from covey.api import as_playable, as_trained, evaluate
from covey.cluster.observers.display import table
from covey.common.errors import ConfigError
from covey.common.locations import without_password
from covey.common.settings import parse_count
from covey.seats import Entrant

ELO_PER_LOGIT = 400 / math.log(10)


@dataclass(frozen=True)
class Tournament:
    outcomes: dict[str, dict[str, Outcomes]]
    """Of each policy against each other one, in all seats."""
    ratings: dict[str, float]
    """On Elo's scale, with a mean of 0. The best comes first."""

    def __str__(self) -> str:
        numbers = {name: str(place) for place, name in enumerate(self.ratings, 1)}
        rows = [
            {"": numbers[name], "policy": name, "rating": f"{rating:+.0f}"}
            | {
                f"vs {numbers[other]}": "-".join(map(str, self.outcomes[name].get(other, ())))
                for other in numbers
            }
            for name, rating in self.ratings.items()
        ]
        return table(rows, right=list(rows[0])[2:]) + "\nEach cell has the row's wins, draws and losses."


def tournament(
    policies: Sequence[Any] | Mapping[str, Any],
    env: EnvLike | None = None,
    *,
    episodes: int = 100,
    **options: Any,
) -> Tournament:
    """Play each pair of policies against each other in a PettingZoo env. Trained ones sample their actions.

    Args:
        policies: What `evaluate` takes, or "random". A mapping gives them names.
        env: By default that of the first trained policy, with its `env_args`.
        episodes: The games of each pair. In half of them, each is the other's `opponent`.
        options: As for `evaluate`, such as `seed` and `env_args`.
    """
    named = dict(policies) if isinstance(policies, Mapping) else _named(policies)
    if len(named) < 2:
        raise ConfigError("A tournament needs two policies or more, in a list.")
    if unfit := options.keys() & {"agents", "opponent", "stochastic", "video"}:
        raise ConfigError(f"{min(unfit)} has no effect on a tournament. Leave it out.")
    half = math.ceil(parse_count(episodes, "episodes is a whole number of at least 1", 1) / 2)
    trust, policy_name = options.get("trust", False), options.pop("policy_name", None)
    players = {name: as_playable(one, trust) for name, one in named.items()}
    for name, player in players.items():
        if not isinstance(player, Scripted):
            player = players[name] = as_trained(
                player, trust, policy_name=policy_name if player.policies else None
            )
            player._require_one("A place in a tournament")
    entrants = {name: Entrant.of(one).in_every_seat() for name, one in players.items()}
    if env is None and (host := next((one for one in entrants.values() if one.described.env), None)):
        entrants = {name: one.in_env_of(host) for name, one in entrants.items()}
    games = {name: {other: np.zeros(3, int) for other in named if other != name} for name in named}
    for name, other in itertools.permutations(named, 2):
        player, rival = players[name], players[other]
        sampling: dict[str, Any] = {} if isinstance(player, Scripted) else {"stochastic": True}
        opponent = (rival.code or "random") if isinstance(rival, Scripted) else rival
        played = evaluate(entrants[name], env, episodes=half, opponent=opponent, **sampling, **options)
        total = np.sum(list(played.outcomes.values()), axis=0)
        games[name][other] += total
        games[other][name] += total[::-1]
    outcomes = {
        name: {other: Outcomes(*one.tolist()) for other, one in own.items()} for name, own in games.items()
    }
    return Tournament(outcomes, ratings_of(outcomes))


def _named(policies: Sequence[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for place, one in enumerate(policies if isinstance(policies, list | tuple) else [], 1):
        name = getattr(one, "__name__", type(one).__name__)
        name = without_password(one) if isinstance(one, str | os.PathLike) else name
        named[f"{name} ({place})" if name in named else name] = one
    return named


def ratings_of(outcomes: Mapping[str, Mapping[str, Outcomes]]) -> dict[str, float]:
    """The Bradley-Terry fit, by Newton's method. One more draw for each pair keeps a clean sweep finite."""
    names = list(outcomes)
    points = np.array(
        [
            [own[other].wins + (own[other].draws + 1) / 2 if other in own else 0 for other in names]
            for own in outcomes.values()
        ]
    )
    games, logits = points + points.T, np.zeros(len(names))
    for _ in range(100):
        expected = 1 / (1 + np.exp(logits - logits[:, None]))
        curvature = games * expected * (1 - expected)
        step = np.linalg.lstsq(np.diag(curvature.sum(1)) - curvature, (points - games * expected).sum(1))[0]
        logits += step.clip(-1, 1)
    ratings = ELO_PER_LOGIT * (logits - logits.mean())
    return dict(sorted(zip(names, ratings.tolist(), strict=True), key=lambda pair: -pair[1]))
