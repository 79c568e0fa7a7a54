"""Episodes on seeded envs of their own, greedy or sampled."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from covey.actors.collect.slices import SlicePlayer
from covey.actors.envs.agents.others import OPPONENT, TEAMMATE
from covey.actors.envs.agents.outcomes import Outcome
from covey.actors.envs.agents.roster import Roster
from covey.actors.envs.backends.step import Step
from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.episode_limits import FIRST_LIMIT, LAST_LIMIT
from covey.actors.noise import NormalNoise
from covey.actors.opponents import EPSILON, PolicyMapping, contestant_for
from covey.actors.player import Player
from covey.actors.policies.policy import Policy
from covey.actors.rivals import Chooser, ScriptedContestant
from covey.actors.scripted import Scripted
from covey.actors.scripted_player import ScriptedPlayer
from covey.common.metrics import Gauges, Metric, Tally, add_to, means
from covey.common.seeding import derive_seed
from covey.common.state import Array

ENVS_AT_ONCE = 32
NOISE_STEPS = 16
ROLLOUT_BYTES = 2**22

Playable = Policy | Scripted
Look = Callable[[Any], None]
"""Is shown the first env after its reset, and after each step."""


class Outcomes(NamedTuple):
    """How many games ended each way."""

    wins: int
    draws: int
    losses: int

    @classmethod
    def of(cls, scores: Sequence[float | None]) -> "Outcomes":
        return cls(scores.count(1), scores.count(0.5), scores.count(0))

    def rates(self) -> dict[str, float]:
        names = ("win_rate", "draw_rate", "loss_rate")
        return {name: count / sum(self) for name, count in zip(names, self, strict=True)}


@dataclass(frozen=True)
class Evaluation:
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    capped: int = 0
    """How many of the episodes the step cap cut short."""
    metrics: dict[str, float | str] = field(default_factory=dict)
    outcomes: dict[str, Outcomes] = field(default_factory=dict)
    """Against an opponent, by the seat that the policy played."""
    policy_returns: dict[str, float] = field(default_factory=dict)
    """If several policies played together, the mean return of each. A game's return is their mean."""

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths))


@dataclass
class Played:
    """An evaluation's episodes, or a slice of them, by their numbers."""

    results: dict[int, tuple[float, int]] = field(default_factory=dict)
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    cut: list[int] = field(default_factory=list)
    tally: Tally = field(default_factory=dict)

    def add(self, other: "Played") -> None:
        self.results |= other.results
        self.outcomes |= other.outcomes
        self.cut = sorted(self.cut + other.cut)
        add_to(self.tally, other.tally)

    def joined(self) -> "Played":
        """Less the games that ended without the policy's agents, which say nothing of it, unless all did."""
        absent = {number for number, game in self.outcomes.items() if not game.has_joined} - {*self.cut}
        if len(absent) == len(self.results):
            return self
        results = {number: result for number, result in self.results.items() if number not in absent}
        outcomes = {number: game for number, game in self.outcomes.items() if number not in absent}
        return replace(self, results=results, outcomes=outcomes)

    def summary(self) -> Evaluation:
        returns, lengths = zip(*(result for _, result in sorted(self.results.items())), strict=True)
        scores: dict[str, list[float]] = {}
        for _, game in sorted(self.outcomes.items()):
            if game.score is not None:
                scores.setdefault(game.seat, []).append(game.score)
        by_seat = {seat: Outcomes.of(own) for seat, own in scores.items()}
        earned: dict[str, list[float]] = {}
        for name, value in (pair for _, game in sorted(self.outcomes.items()) for pair in game.by_policy):
            earned.setdefault(name, []).append(value)
        by_policy = {name: float(np.mean(values)) for name, values in earned.items()}
        return Evaluation(returns, lengths, len(self.cut), means(self.tally), by_seat, by_policy)


def run_episodes(
    policy: Playable, recipe: EnvRecipe, episodes: int, seed: int, max_steps: int | None, **options: Any
) -> Evaluation:
    """`options` are those of `play`. Without `max_steps`, episodes go on to their end, if they have one."""
    limit = max_steps or (LAST_LIMIT if options.get("look") else FIRST_LIMIT)
    played = play(policy, recipe, episodes, seed, limit, **options)
    may_end = played.cut and max_steps is None and limit < LAST_LIMIT
    if may_end and not play(policy, recipe, played.cut[0] + 1, seed, LAST_LIMIT, **options).cut:
        played = play(policy, recipe, episodes, seed, LAST_LIMIT, **options)
    return played.joined().summary()


def play(
    policy: Playable,
    recipe: EnvRecipe,
    episodes: int,
    seed: int,
    max_steps: int,
    metrics: Sequence[Metric] = (),
    stochastic: bool = False,
    at_once: int = ENVS_AT_ONCE,
    look: Look | None = None,
    opponent: Chooser | None = None,
    piece: tuple[int, int] = (0, 1),
    seconds: float = math.inf,
) -> Played:
    """Each env plays one episode. Counting the first episodes to end would favour short ones.

    Without an `opponent`, any agents that the policy was not trained for act at random. With a `piece` of
    (i, n), it plays the i-th of n slices of each batch, as that would go among the rest.
    """
    gauges = Gauges(metrics, ("action", "episode"), "eval/")
    played, team, (part, parts) = Played(), recipe.team_size, piece
    at_once = 1 if recipe.source.instance and not isinstance(recipe.source.instance, VectorEnv) else at_once
    size, first, deadline = 0, 0, time.monotonic() + seconds
    while (first := first + size) < episodes:
        size = min(episodes - first, at_once)
        # A last, smaller batch is cut at the same places, so that an `env_index` stays in one process.
        start, stop = (min(size, min(episodes, at_once) * end // parts) for end in (part, part + 1))
        if not (count := stop - start):
            continue
        envs = EnvBatch(
            recipe,
            count * team,
            derive_seed(seed, "eval"),
            "evaluation",
            (first + start) * team,
            gauges.watch if gauges.metrics else None,
            once=True,
            tolerant=False,
            others=lineup_for(policy, recipe, opponent, EPSILON if stochastic else None, (start, size)),
            share_start=start,
        )
        with closing(envs):
            envs.reset()
            if envs.count < count:  # A factory of vector envs has a size of its own.
                size = stop = count = envs.count
            acting, noises = _player_of(policy, envs, seed, stochastic, first, range(start, stop), size)
            results, playing = _play_once(envs, recipe, count, acting, noises, max_steps, deadline, look)
        for game in envs.outcomes:  # Its figures are means over its learning agents, who may not have moved.
            results[game.game] = game.mean_return, round(game.mean_length)
            played.outcomes[first + start + game.game] = game
        played.cut += (first + start + np.flatnonzero(playing)).tolist()
        played.results |= enumerate(results[:count], first + start)
    played.tally = gauges.take()
    return played


def _player_of(
    policy: Playable, envs: EnvBatch, seed: int, stochastic: bool, first: int, own: range, size: int
) -> tuple[Player | SlicePlayer | ScriptedPlayer, Iterator[Array | None]]:
    """For the envs `own` of a batch of `size`, which begins with the episode `first`. Also its noise."""
    team, is_slice = envs.recipe.team_size, len(own) < size
    if isinstance(policy, Scripted):
        return ScriptedPlayer(policy, envs, seed, (first + own.start) * team, True), itertools.repeat(None)
    player, rows = Player(policy), size * team if is_slice else envs.count
    streams = range(first * team, first * team + rows)
    return (
        SlicePlayer(player, slice(own.start * team, own.stop * team), rows) if is_slice else player,
        _noise(policy, seed, streams) if stochastic else itertools.repeat(None),
    )


def as_contestant(policy: Playable, roster: Roster, epsilon: float | None = EPSILON) -> Chooser:
    return (
        ScriptedContestant(policy)
        if isinstance(policy, Scripted)
        else contestant_for(policy, roster, epsilon)
    )


def lineup_for(
    policy: Playable,
    recipe: EnvRecipe,
    opponent: Chooser | None,
    epsilon: float | None,
    place: tuple[int, int] | None = None,
) -> PolicyMapping | None:
    """The policy's teammates explore with `epsilon`, or with None are greedy."""
    if recipe.roster is None:
        return None
    lineup = PolicyMapping(recipe.roster, place=place)
    lineup.roles[TEAMMATE] = as_contestant(policy, recipe.roster, epsilon)
    lineup.roles |= {OPPONENT: opponent} if opponent else {}
    return lineup


def _play_once(
    envs: EnvBatch,
    recipe: EnvRecipe,
    count: int,
    player: Player | SlicePlayer | ScriptedPlayer,
    noises: Iterator[Array | None],
    max_steps: int,
    deadline: float,
    look: Look | None,
) -> tuple[list[tuple[float, int]], Array]:
    """The return and length of the first episode of the first `count` envs, and which have not ended."""
    playing = np.arange(envs.count) < count
    returns, lengths = np.zeros(envs.count), np.zeros(envs.count, np.int64)

    def is_over(step: Step) -> bool:
        player.observe(step)
        if look:
            look(envs.envs[0])
        np.add(returns, step.reward, out=returns, where=playing)
        np.add(lengths, playing, out=lengths)
        playing[step.terminated | step.truncated] = False
        return not np.count_nonzero(unfinished())

    def unfinished() -> Array:
        if recipe.roster is None:
            return playing
        return np.logical_not(np.bincount([outcome.game for outcome in envs.outcomes], minlength=count))

    if look:
        look(envs.envs[0])
    at_once = max(1, min(64, ROLLOUT_BYTES // sum(rows.nbytes for rows in envs.inputs.values())))
    for first in range(0, max_steps, at_once):
        envs.run(min(at_once, max_steps - first), lambda seen: player.act(seen, next(noises)).action, is_over)
        if not unfinished().any() or time.monotonic() > deadline:
            break
    return list(zip(returns.tolist(), lengths.tolist(), strict=True)), unfinished()


def _noise(policy: Policy, seed: int, episodes: range) -> Iterator[Array]:
    """Each episode has a stream of its own, so it goes the same way however many are played at once."""
    players = [Player(policy, NormalNoise(derive_seed(seed, "eval noise", episode))) for episode in episodes]
    chance = np.full((NOISE_STEPS, 1), EPSILON)
    while True:
        yield from np.concatenate([player.draw_noise(chance) for player in players], axis=1)
