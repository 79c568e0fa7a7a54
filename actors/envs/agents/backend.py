"""PettingZoo envs as a batch in which each learning agent is a column.

A step takes each column from one of its agent's turns to the next. The other seats are played in between,
and the rewards on the way are summed. A column whose agent has left, or has yet to join, is not valid.
An agent that comes back plays a new episode in its column.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from covey.actors.envs.agents.games import BrokenRule, Game, Ledger, View
from covey.actors.envs.agents.others import OPPONENT, SNAPSHOT, TEAMMATE, Decision, Masks, Others
from covey.actors.envs.agents.outcomes import Outcome, outcome_of
from covey.actors.envs.agents.roster import STATE, Roster, with_id
from covey.actors.envs.backends.seeded import MAX_LOGGED_ACTIONS, WENT_ANOTHER_WAY, SeededEnvs
from covey.actors.envs.backends.step import Resuming, Setup, Step
from covey.actors.envs.calls import repeat
from covey.actors.spaces.observations import BadValue
from covey.common.errors import EnvError
from covey.common.state import Array, Columns, State

MAX_MOVES_WITHOUT_TURN = 10_000
MAX_MOVES_AFTER_LEAVING = 1_000
"""When the learning agents have all left, the game is played on for its outcome, but only so far."""


@dataclass
class _Table:
    """An env's current episode."""

    game: Game
    columns: dict[int, int]
    """By learning seat."""
    generator: np.random.Generator
    """For the other seats. Each game has its own, so that none depends on the rest of the batch."""
    opponent_role: str
    lot: int
    chosen: dict[int, Array] = field(default_factory=dict)
    """By seat, the packed actions of the next move."""
    log: dict[int, list[Array]] = field(default_factory=dict)
    memories: dict[int, Array] = field(default_factory=dict)
    acted: set[int] = field(default_factory=set)
    """The learning seats whose transition is open."""
    moves_after_leaving: int = 0
    have_chosen: set[int] = field(default_factory=set)
    """The other seats whose episode has begun."""
    is_over: bool = False


class AgentEnvs(SeededEnvs):
    def __init__(
        self,
        make: Callable[[int], Any],
        count: int,
        setup: Setup,
        masks: Masks,
        roster: Roster,
        outcomes: list[Outcome],
        others: Others,
        locate: Callable[[int], str],
    ) -> None:
        """`count` and `first_index` are of envs, not of columns. `locate` names an env.

        Each game adds to `outcomes` when it ends. With `once`, one that has not ended does so on `close`.
        """
        self._roster, self._masks, self._others, spaces = roster, masks, others, setup.spaces
        super().__init__(make, count, setup)
        self.count, self._locate = count * roster.team_size, locate
        self._tables = [self._new_table(index) for index in range(count)]
        self._has_keys = [isinstance(space, Mapping) for space in roster.observation_spaces]
        self._blank = spaces.empty(1)
        """What a column without an agent shows."""
        if spaces.state_size:
            self._blank[STATE] = np.zeros((1, spaces.state_size), np.float32)
        self._outcomes = outcomes

    def _seed_spaces(self, index: int, env: Any) -> None:
        for seat, agent in enumerate(self._roster.agents):
            for name in ("observation_space", "action_space"):
                with suppress(AttributeError):  # Its spaces come with a reset, which then seeds them.
                    getattr(env, name)(agent).seed(self._derive(index, name, seat))

    def _steps_taken(self, index: int) -> int:
        return self._tables[index].game.ledger.moves

    def _new_table(self, index: int) -> _Table:
        roster, episode = self._roster, self._episode[index]
        generator = np.random.default_rng(self._derive(index, episode, "others"))
        role = SNAPSHOT if generator.random() < self._others.snapshot_share else OPPONENT
        learning = roster.learning_in(self._first_index + index + episode, role == SNAPSHOT)
        columns = {seat: index * roster.team_size + roster.place_of(seat) for seat in learning}
        return _Table(Game(roster), columns, generator, role, self._derive(index, episode, "league"))

    @property
    def is_present(self) -> Array:
        """Which columns have an agent that is to act."""
        is_present = np.zeros(self.count, np.bool_)
        for table in self._tables:
            is_present[[at for seat, at in table.columns.items() if seat in table.game.ledger.to_move]] = True
        return is_present

    def where(self, index: int) -> str:
        return f"{self._locate(index)}, {self._tables[index].game.moment}"

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except BrokenRule as broken:
            index = self._entropy.env if broken.game is None else broken.game
            raise EnvError.in_env(self.where(index), broken) from None

    def start(self) -> Columns:
        inputs = {name: row.repeat(self.count, 0) for name, row in self._blank.items()}
        self._restart(range(len(self._envs)), inputs)
        return inputs

    def _restart(self, indices: Sequence[int], inputs: Columns) -> None:
        step = Step(inputs, np.zeros(self.count), *np.zeros((3, self.count), np.bool_))
        with self._blaming():
            for index in indices:
                self._begin(index)
                for name, row in self._blank.items():
                    inputs[name][self._columns_of(index)] = row
            self._play_until_turns(indices, step)

    def _columns_of(self, index: int) -> list[int]:
        return list(range(index * self._roster.team_size, (index + 1) * self._roster.team_size))

    def _begin(self, index: int) -> None:
        self._called_at[index].clear()
        while True:  # Ends when the reset works or `on_crash` raises.
            self._episode[index] += 1
            table = self._tables[index] = self._new_table(index)
            try:
                table.game.open(self._envs[index], self._reset(index))
                return
            except BrokenRule:
                raise
            except Exception as error:
                self._rebuild(index, error)

    def _rebuild(self, index: int, error: Exception) -> None:
        self._on_crash(self._columns_of(index), error)
        self._replace(index, self.calls)

    def step(self, chosen: Array, step: Step) -> None:
        packed = self._spaces.actions.pack(chosen)
        playing = [index for index, table in enumerate(self._tables) if not table.is_over]
        step.valid[:] = False
        for name, row in self._blank.items():
            step.inputs[name][:] = row
        with self._blaming():
            for index in playing:
                table = self._tables[index]
                for seat in table.game.ledger.to_move:
                    if (column := table.columns.get(seat)) is not None:
                        table.chosen[seat], step.valid[column] = self._own(seat, packed[column]), True
                        table.acted.add(seat)
                self._move(index, step)
            self._play_until_turns(playing, step)

    def _own(self, seat: int, packed: Array) -> Array:
        if share := self._roster.shares.get(seat):
            packed = self._roster.actions[seat].pack(share.own_actions(packed[None]))[0]
        return packed

    def _move(self, index: int, step: Step) -> None:
        table, self._entropy.env = self._tables[index], index
        game = table.game
        actions = {seat: self._for_env(seat, table.chosen[seat]) for seat in game.ledger.to_move}
        if game.ledger.moves < MAX_LOGGED_ACTIONS:
            for seat in actions:
                table.log.setdefault(seat, []).append(table.chosen[seat].copy())
        try:
            game.move(self._envs[index], actions)
        except BrokenRule:
            raise
        except Exception as error:
            step.valid[[table.columns[seat] for seat in table.acted]] = False
            self._rebuild(index, error)
            self._begin(index)

    def _for_env(self, seat: int, packed: Array) -> Any:
        return self._roster.actions[seat].unpack(np.array([packed]))[0]  # A copy, which the env may change.

    def _play_until_turns(self, indices: Sequence[int], step: Step) -> None:
        """Until a learning agent is to act in each env. Those who act along with it have then chosen."""
        for _ in range(MAX_MOVES_WITHOUT_TURN):
            decisions: list[Decision] = []
            indices = [index for index in indices if self._attend(index, step, decisions)]
            if decisions:
                self._others.choose(decisions, len(self._envs))
            for decision in decisions:
                table = self._tables[decision.game]
                table.chosen[decision.seat] = decision.action
                if decision.memory is not None:
                    table.memories[decision.seat] = decision.memory
            if not indices:
                return self._check(step.inputs)
            for index in indices:
                if self._tables[index].is_over:
                    self._begin(index)
                else:
                    self._move(index, step)
        names = ", ".join(self._roster.names[seat] for seat in self._tables[indices[0]].columns)
        raise BrokenRule(f"{names} has had no turn in {MAX_MOVES_WITHOUT_TURN:,} steps", indices[0])

    def _check(self, inputs: Columns) -> None:
        """At once, since a column may be another agent's by the end of the rollout."""
        try:
            self._spaces.check(inputs)
        except BadValue as bad:
            index = (bad.row or 0) // self._roster.team_size
            seats = {column: seat for seat, column in self._tables[index].columns.items()}
            agent = self._roster.agents[seats[bad.row or 0]]
            raise BrokenRule(f"for {agent!r}, {self._worded(bad)}", index) from None

    def _worded(self, bad: BadValue) -> str:
        """Without a policy's place in the joint spaces, which the env knows nothing of."""
        return re.sub(r"^(\w+)\.\d+", r"\1", str(bad)) if self._roster.groups else str(bad)

    def _attend(self, index: int, step: Step, decisions: list[Decision]) -> bool:
        """Take in an env's last move. Returns whether it has to go on before a learning agent can act."""
        table, self._entropy.env = self._tables[index], index
        game, side = table.game, self._roster.side_of(tuple(table.columns), table.opponent_role == SNAPSHOT)
        for seat, view in game.ended.items():
            table.memories.pop(seat, None)
            table.have_chosen.discard(seat)
            if seat in table.acted:
                column = table.columns[seat]
                (step.terminated if view.terminated else step.truncated)[column] = True
                step.finals[column] = {name: row.copy() for name, row in self._blank.items()}
                self._show(index, step.finals[column], 0, seat, view, is_last=True)
                self._close_transition(table, seat, view, view.unpaid, step)
        have_left = all(seat in game.ledger.left for seat in table.columns)
        table.moves_after_leaving = table.moves_after_leaving + 1 if have_left else 0
        if not game.waiting or table.moves_after_leaving > MAX_MOVES_AFTER_LEAVING:
            table.is_over = True
            self._outcomes.append(self._outcome(index))
            return not self._once
        goes_on = True
        for seat, view in game.waiting.items():
            if seat in table.columns:
                goes_on = False
                self._show(index, step.inputs, table.columns[seat], seat, view)
                if seat in table.acted:
                    self._close_transition(table, seat, view, game.take_unpaid(seat), step)
                continue
            role = TEAMMATE if seat in side else table.opponent_role
            reward = game.take_unpaid(seat)
            legal, memory = self._masks.legal(seat, view, role != TEAMMATE), table.memories.get(seat)
            of_game = table.generator, memory, table.lot, seat not in table.have_chosen
            decisions.append(Decision(index, seat, role, view.observation, legal, reward, *of_game))
            table.have_chosen.add(seat)
        if not goes_on and self._spaces.state_size:
            step.inputs[STATE][list(table.columns.values())] = self._state(index)
        return goes_on

    def _close_transition(self, table: _Table, seat: int, view: View, reward: float, step: Step) -> None:
        step.reward[table.columns[seat]] = reward
        table.acted.remove(seat)
        if self._watch:
            action, info = self._for_env(seat, table.chosen[seat]), view.info or {}
            self._watch(action, view.observation, reward, seat in table.game.ended, info)

    def _show(
        self, index: int, inputs: Columns, row: int, seat: int, view: View, is_last: bool = False
    ) -> None:
        observation = with_id(view.observation, seat) if self._roster.seating.agent_id else view.observation
        mask = None if view.terminated else self._masks.given(seat, view)
        if isinstance(view.observation, Mapping) and not self._has_keys[seat]:
            raise BrokenRule(
                f"the observation of {self._roster.agents[seat]!r} is a dict, but its space is not. Declare "
                f"it as a gymnasium.spaces.Dict with the keys {list(view.observation)}"
            )
        if view.terminated and view.observation is None:
            return
        try:
            # An agent that is cut short often has no legal action left, as it is no longer its turn.
            is_unmasked = mask is None or (is_last and not self._allows_any(seat, mask))
            if share := self._roster.shares.get(seat):
                observation, mask = share.joint_observation(observation), share.joint_mask(mask)
            self._spaces.write(inputs, row, observation, mask, is_unmasked)
            if is_last:
                self._spaces.check(inputs)
        except BadValue as bad:
            raise BrokenRule(f"for {self._roster.agents[seat]!r}, {self._worded(bad)}") from None
        if is_last and not view.terminated and self._spaces.state_size:
            inputs[STATE][row] = self._state(index)

    def _allows_any(self, seat: int, mask: Any) -> bool:
        choices = self._roster.actions[seat].choices
        return not (self._spaces.masked and choices) or bool(choices.read_mask(mask).any())

    def _state(self, index: int) -> Array:
        try:
            state = read_state(self._envs[index])
        except Exception as error:
            raise BrokenRule(
                f"state() raised {error!r}. It also has to work after the step that truncates the last agents"
            ) from error
        if state.size != self._spaces.state_size or not np.isfinite(state).all():
            raise BrokenRule(f"state() must give {self._spaces.state_size} finite numbers, not {state!r:.80}")
        return state

    def close(self) -> None:
        unfinished = [index for index, table in enumerate(self._tables) if self._once and not table.is_over]
        self._outcomes += map(self._outcome, unfinished)
        super().close()

    def _outcome(self, index: int) -> Outcome:
        table = self._tables[index]
        against_pool = table.opponent_role == SNAPSHOT
        return outcome_of(index, table.game.ledger, self._roster, tuple(table.columns), against_pool)

    def get_state(self) -> State:
        return {"envs": [self._table_state(index, table) for index, table in enumerate(self._tables)]}

    def _table_state(self, index: int, table: _Table) -> State:
        ledger = table.game.ledger
        state = self._episode_state(index) | {
            "ledger": copy.deepcopy(vars(ledger)),
            "generator": table.generator.bit_generator.state,
            "role": table.opponent_role,
            "chosen": _by_name(
                {seat: table.chosen[seat] for seat in ledger.to_move if seat not in table.columns}
            ),
            "memories": _by_name(table.memories),
        }
        return state | ({"actions": _by_name(table.log)} if ledger.moves <= MAX_LOGGED_ACTIONS else {})

    def set_state(self, state: State, resuming: Resuming) -> tuple[list[int], list[str]]:
        episodes, inputs = state["envs"], resuming.inputs
        lost, reasons = self._restore(
            state, resuming, lambda index, is_reset: self._replay(index, episodes[index], inputs)
        )
        for index, episode in enumerate(episodes):
            table = self._tables[index] = self._new_table(index)
            table.game = Game(self._roster, Ledger(**copy.deepcopy(episode["ledger"])))
            table.generator.bit_generator.state, table.opponent_role = episode["generator"], episode["role"]
            table.chosen, table.memories = _by_seat(episode["chosen"]), _by_seat(episode["memories"])
            table.log = {seat: list(rows) for seat, rows in _by_seat(episode.get("actions", {})).items()}
        self._outcomes.clear()
        self._restart(lost, inputs)
        return [column for index in lost for column in self._columns_of(index)], reasons

    def _replay(self, index: int, episode: State, inputs: Columns) -> str | None:
        """Play the episode again from its seed. Returns what went wrong, if anything."""
        env, table, calls = self._envs[index], self._new_table(index), self._calls_in_episode(index)
        game, logs = table.game, {seat: iter(rows) for seat, rows in _by_seat(episode["actions"]).items()}
        seen = {name: np.array(column) for name, column in inputs.items()}
        try:
            game.open(env, self._reset(index))
            for move in range(episode["length"]):
                repeat(calls.pop(move, ()), env)
                game.move(env, {seat: self._for_env(seat, next(logs[seat])) for seat in game.waiting})
            for seat in game.waiting.keys() & table.columns.keys():
                self._show(index, seen, table.columns[seat], seat, game.waiting[seat])
        except Exception as error:  # The actions may be illegal without the state that is put back next.
            return f"replaying its actions raised {error!r}"
        finally:
            repeat([call for rest in calls.values() for call in rest], env)
        is_same = all(
            getattr(game.ledger, name) == episode["ledger"][name] for name in ("returns", "to_move")
        )
        return (
            None
            if is_same and all(np.array_equal(seen[name], inputs[name]) for name in seen)
            else WENT_ANOTHER_WAY
        )


def read_state(env: Any) -> Array:
    return np.asarray(env.state(), np.float32).ravel()


def _by_name(by_seat: Mapping[int, Any]) -> Columns:
    return {str(seat): np.array([value]) for seat, value in by_seat.items()}


def _by_seat(by_name: Mapping[str, Array]) -> dict[int, Array]:
    return {int(seat): np.array(value)[0] for seat, value in by_name.items()}
