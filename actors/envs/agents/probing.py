"""What a PettingZoo env shows the learning agents, found by playing until they have had a turn."""

import itertools
from typing import Any

import numpy as np

from covey.actors.envs.agents.backend import MAX_MOVES_WITHOUT_TURN, read_state
from covey.actors.envs.agents.games import BrokenRule, Game
from covey.actors.envs.agents.others import Masks
from covey.actors.envs.agents.roster import Roster
from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError, EnvError

MOVES_TO_MEET_ALL = 50


def spaces_of_game(env: Any, name: str, roster: Roster, masks: Masks, frame_stack: int) -> Spaces:
    Spaces(*roster.policy_spaces)  # Refuses a space before the env has to give a value.
    game, generator = Game(roster), np.random.default_rng(0)
    is_masked: dict[int, bool] = {}
    state_size, seeds = 0, itertools.count()
    try:
        for attempt in range(MAX_MOVES_WITHOUT_TURN):
            if game.waiting:
                game.move(env, _random_move(game, roster, masks, generator))
            else:
                game = Game(roster)
                game.open(env, env.reset(seed=next(seeds)))
            for seat in game.waiting.keys() & roster.learners:
                is_masked[seat] = masks.given(seat, game.waiting[seat]) is not None
                state_size = state_size or (_state_size(env, name) if roster.seating.with_state else 0)
            if len(is_masked) == len(roster.learners) or (is_masked and attempt >= MOVES_TO_MEET_ALL):
                return Spaces(
                    *roster.policy_spaces, any(is_masked.values()), frame_stack, state_size=state_size
                )
        names = ", ".join(roster.names[seat] for seat in roster.learners)
        raise BrokenRule(f"{names} has had no turn in {MAX_MOVES_WITHOUT_TURN:,} steps")
    except BrokenRule as broken:
        raise EnvError.in_env(f"{name}, {game.moment}", broken) from None


def _random_move(game: Game, roster: Roster, masks: Masks, generator: np.random.Generator) -> dict[int, Any]:
    move = {}
    for seat, view in game.waiting.items():
        actions = roster.actions[seat]
        move[seat] = actions.unpack(actions.pack(actions.random(masks.legal(seat, view), 1, generator)))[0]
    return move


def _state_size(env: Any, name: str) -> int:
    try:
        return read_state(env).size
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ConfigError(
            f"central_value needs state() to give an array of numbers, and that of {name} does not: "
            f"{error!r}. Add it to the env, or leave central_value out."
        ) from None
