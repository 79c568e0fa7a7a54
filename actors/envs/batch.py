"""One actor's envs: steps them, checks what they give, and counts their returns."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from covey.actors.envs.agents.backend import AgentEnvs, Outcome
from covey.actors.envs.agents.others import Masks, Others, RandomPlay
from covey.actors.envs.agents.roster import Roster
from covey.actors.envs.backends.plain import PlainEnvs
from covey.actors.envs.backends.step import (
    Backend,
    Crash,
    Resuming,
    Setup,
    Step,
    Steps,
    Watch,
    running_totals,
)
from covey.actors.envs.backends.vector import VectorEnvs
from covey.actors.envs.calls import EnvCall, repeat
from covey.actors.envs.entropy import Entropy
from covey.actors.envs.restore.restoring import Restorer
from covey.actors.envs.restore.saved import Saved
from covey.actors.envs.restore.separately import SEPARATE, SeparateRestorer, is_separate, shared_among
from covey.actors.envs.restore.snapshots import Snapshots
from covey.actors.envs.source import EnvSource
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.actors.spaces.observations import BadValue
from covey.common.errors import EnvError
from covey.common.seeding import derive_seed
from covey.common.state import Array, Columns, State, concatenate

log = logging.getLogger("covey")

MAX_CRASHES_IN_A_ROW = 5
STEPS_THAT_END_A_STREAK = 1_000
_LARGEST_REWARD = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class EnvRecipe:
    source: EnvSource
    spaces: Spaces
    native: bool = False
    use_mask: bool = True
    roster: Roster | None = None
    """If the env has several agents."""

    @property
    def team_size(self) -> int:
        """How many of a batch's columns one env fills."""
        return self.roster.team_size if self.roster else 1


def _makers_of(vector: SyncVectorEnv, make_vector: Callable[[], Any]) -> Callable[[int], Any]:
    """Makes one of a vector's envs again. `make_vec` leaves a spent generator where the functions were."""
    functions = vector.env_fns

    def make(index: int) -> Any:
        if isinstance(functions, Sequence):
            return functions[index]()
        with closing(make_vector()) as another:
            return another.envs.pop(index)

    return make


class EnvBatch:
    """`count` envs, or as many as a factory of vector envs makes. Call `start` or `set_state` first.

    With `once`, as for evaluation, an env need not go on after its first episode. Unless
    `tolerant`, an env's exception is passed on at once. `entropy_seed` replaces `seed` for the
    generators that envs make without one. If the env has several agents, `count` and `first_index`
    count those that learn, and `others` plays the rest: by default at random. A share of a batch that
    plays once has `share_start` envs before it.
    """

    def __init__(
        self,
        recipe: EnvRecipe,
        count: int,
        seed: int,
        owner: str,
        first_index: int = 0,
        watch: Watch | None = None,
        once: bool = False,
        tolerant: bool = True,
        entropy_seed: int | None = None,
        others: Others | None = None,
        share_start: int = 0,
    ) -> None:
        count, first_index = math.ceil(count / recipe.team_size), first_index // recipe.team_size
        self._others, self._share_start = others, share_start
        self._games: AgentEnvs | None = None
        self.outcomes: list[Outcome] = []
        """Of the games that have ended, if the env has several agents, for the reader to clear in place."""
        self._recipe, self._owner, self._once, self._tolerant = recipe, owner, once, tolerant
        self.entropy = Entropy(seed if entropy_seed is None else entropy_seed, first_index)
        with self.entropy:
            self._backend = self._open(count, seed, first_index, watch)
        self.saves_separately = False
        """Whether `get_state` saves each env on its own. Set it before `start` or `set_state`."""
        self.was_audited = False
        """Whether the latest `audit` was one of those that look."""
        self.has_other_hashes = False
        """Whether the envs were restored from a process in which strings hashed differently."""
        self._snapshots: Snapshots | None = None
        self._separate: list[Snapshots] = []
        self._running: Steps | None = None
        self.count = self._backend.count
        self.inputs: Columns = {}
        self.crashes: list[Crash] = []
        """The exceptions that envs were rebuilt after, for the reader to clear."""
        self.finished: list[tuple[float, int]] = []
        """The return and length of each finished episode, for the reader to clear."""
        self.returns = np.zeros(self.count)
        self.lengths, self._steps, self._streak, self._crashed_at = np.zeros((4, self.count), np.int64)

    def _open(self, count: int, seed: int, first_index: int, watch: Watch | None) -> Backend:
        recipe = self._recipe

        def make_new(index: int = 0) -> Any:
            own_seed = derive_seed(seed, "factory", first_index + index)
            # Batches that play once follow one another, so each can have the same indices.
            env_index = index + (self._share_start if self._once else first_index)
            return recipe.source.make(count, recipe.native, own_seed, env_index)

        first = [make_new()]
        spaces, use_mask = recipe.spaces, recipe.use_mask
        setup = Setup(spaces, seed, first_index, use_mask, self._crashed, watch, self.entropy, self._once)

        def make(index: int = 0) -> Any:
            return first.pop() if first else make_new(index)

        if roster := recipe.roster:
            masks, others = (
                Masks(roster, recipe.source.mask_from, use_mask),
                self._others or RandomPlay(roster),
            )
            self._games = AgentEnvs(make, count, setup, masks, roster, self.outcomes, others, self._env_name)
            return self._games
        if type(vector := first[0]) is SyncVectorEnv:
            # Taken out of the vector, its envs can be seeded by episode, and replayed.
            makers = _makers_of(vector, make_new)
            made, vector.envs = dict(enumerate(vector.envs)), []

            def make_own(index: int) -> Any:
                env = made.pop(index, None)
                return makers(index) if env is None else env

            return PlainEnvs(make_own, len(made), setup)
        if isinstance(vector, VectorEnv):
            return VectorEnvs(make, setup, recipe.source.autoreset)
        return PlainEnvs(make, count, setup)

    def start(self, calls: Sequence[EnvCall] = ()) -> list[str]:
        """Returns why a run on these envs is not exact, if that is plain already.

        Envs that join a run get the `calls` that the others have had, and then begin another episode.
        """
        self._begin_episodes()
        if not self._once:
            factory = self._recipe.source.factory
            self._snapshots = Snapshots(self.envs, factory)
            self._separate = [Snapshots([env], factory) for env in self.envs if self.saves_separately]
        if calls:
            self._backend.calls = list(calls)
            with self.entropy:
                for env in self._each_env():
                    repeat(calls, env)
            self._begin_episodes()
        return self._inexact_because()

    def _begin_episodes(self) -> None:
        with self._locating(ahead=0), self.entropy:
            self.inputs = self._backend.start()
            self._recipe.spaces.check(self.inputs)

    def _each_env(self) -> Iterator[Any]:
        for index, env in enumerate(self.envs):
            self.entropy.env = index
            yield env

    def call(self, call: EnvCall, keep: bool) -> list[Any]:
        """Without `keep`, the call must leave the envs as they are."""
        with self.entropy:
            results = [result for env in self._each_env() for result in call.on(env)]
        if keep:
            self._backend.keep(call)
        return results

    @property
    def envs(self) -> Sequence[Any]:
        """Each env, or the one vector env."""
        return self._backend.envs

    @property
    def is_present(self) -> Array:
        """Which columns have an agent that is to act."""
        return self._games.is_present if self._games else np.ones(self.count, np.bool_)

    @property
    def snapshots(self) -> Snapshots:
        assert self._snapshots is not None
        return self._snapshots

    def audit(self) -> list[str]:
        """Call after each round. Returns why a run on these envs is not exact, resumed or not."""
        for snapshots, _ in self._saving():
            self.was_audited = snapshots.audit.after_round()
        return self._inexact_because()

    def _saving(self) -> list[tuple[Snapshots, Sequence[Any]]]:
        if not self._separate:
            return [(self.snapshots, self.envs)]
        return [(own, [env]) for own, env in zip(self._separate, self.envs, strict=True)]

    def shared_object(self) -> str | None:
        """With `saves_separately`: something that two envs hold, and would each get a copy of."""
        return shared_among(self._separate)

    def _inexact_because(self) -> list[str]:
        audits = [snapshots.audit for snapshots in (self._snapshots, *self._separate) if snapshots]
        reasons = dict.fromkeys(reason for audit in audits for reason in audit.reasons)
        return [f"{self._recipe.source.name} is not reproducible: {reason}" for reason in reasons]

    def step(self, actions: Array) -> Step:
        """Take the policy's actions, and leave what it sees next in `inputs`."""
        return self.run(1, lambda inputs: actions).rows[0]

    def run(
        self, length: int, choose: Callable[[Columns], Array], stops: Callable[[Step], bool] | None = None
    ) -> Steps:
        """`length` steps with the policy's actions, which `choose` gives for what the envs show.

        `stops` sees each step, and may end the run after it.
        Values are checked at the end, all at once, and sooner only where an env could get a bad action.
        """
        spaces, take_step = self._recipe.spaces, self._backend.step
        steps = self._running = Steps(length, self.inputs)
        inputs = self.inputs
        try:
            with self.entropy:
                for step in steps.rows:
                    actions = choose(inputs)
                    if actions.dtype.kind == "f" and not np.isfinite(actions).all():
                        self._settle()
                    take_step(actions, step)
                    inputs = step.inputs
                    if spaces.masked:
                        spaces.choices.check_masks(inputs[MASK])
                    steps.taken += 1
                    if stops and stops(step):
                        break
        except BadValue as bad:
            self._settle()
            raise self._located(bad, ahead=1) from None
        finally:
            self._settle()  # Also after an exception, whose cause may be a bad value in an earlier row.
            self._running = None
        # The caller may change the rows.
        self.inputs = {name: rows.copy() for name, rows in inputs.items()}
        return steps

    def _settle(self) -> None:
        """Check and count the steps that have been taken since the last call."""
        steps = self._running
        if steps is None or steps.settled == steps.taken:
            return
        span, steps.settled = slice(steps.settled, steps.taken), steps.taken
        try:
            self._check_at_once(steps, span)
        except BadValue:
            for row in range(span.start, span.stop):
                try:
                    self._check(steps.rows[row])
                except BadValue as bad:
                    raise self._located(bad, ahead=1) from None
                self._count(steps, slice(row, row + 1))
            raise
        self._count(steps, span)

    def _check_at_once(self, steps: Steps, span: slice) -> None:
        if not np.abs(steps.reward[span]).max() <= _LARGEST_REWARD:
            raise BadValue("reward", "is NaN or infinite")
        if finals := [final for step in steps.rows[span] for final in step.finals.values()]:
            self._recipe.spaces.check(concatenate(finals))
        for name, part in self._recipe.spaces.parts.items():
            part.check(steps.inputs[name][span.start + 1 : span.stop + 1])

    def _count(self, steps: Steps, span: slice) -> None:
        valid, ended = steps.valid[span], steps.terminated[span] | steps.truncated[span]
        goes_on = valid & ~ended  # A row that is not valid lies between two episodes.
        returns = running_totals(steps.reward[span], goes_on, self.returns)
        lengths = running_totals(valid, goes_on, self.lengths)
        self._steps += valid.sum(axis=0)
        if ended.any():
            self.finished += zip(returns[ended].tolist(), lengths[ended].tolist(), strict=True)
            self._streak[ended.any(axis=0)] = 0

    def _check(self, step: Step) -> None:
        if not np.abs(step.reward).max() <= _LARGEST_REWARD:
            row = int(np.argmin(np.abs(step.reward) <= _LARGEST_REWARD))
            raise BadValue("reward", f"is NaN or infinite ({step.reward[row]})", row)
        for index, final in step.finals.items():
            try:
                self._recipe.spaces.check(final)
            except BadValue as bad:
                bad.row = index
                raise
        self._recipe.spaces.check(step.inputs)

    @contextmanager
    def _locating(self, ahead: int) -> Iterator[None]:
        try:
            yield
        except BadValue as bad:
            raise self._located(bad, ahead) from None

    def _located(self, bad: BadValue, ahead: int) -> EnvError:
        return EnvError.in_env(self._where(bad.row, ahead), bad)

    def _env_name(self, index: int) -> str:
        return f"{self._recipe.source.name}, env {index} of {self._owner}"

    def _where(self, index: int | None, ahead: int = 1) -> str:
        name = self._recipe.source.name
        if self._games:
            return self._games.where((index or 0) // self._recipe.team_size)
        if index is None:
            return f"{name}, the vector env of {self._owner}, at step {self._steps.max() + ahead}"
        return (
            f"{self._env_name(index)}, at step {self._steps[index] + ahead} "
            f"(step {self.lengths[index] + ahead} of its episode)"
        )

    def _crashed(self, indices: list[int], error: Exception) -> None:
        self._settle()
        where = self._where(indices[0] if len(indices) == 1 or self._games else None)
        recovered = self._steps[indices] - self._crashed_at[indices] >= STEPS_THAT_END_A_STREAK
        self._streak[indices] = np.where(recovered, 0, self._streak[indices]) + 1
        self._crashed_at[indices] = self._steps[indices]
        streak = self._streak[indices].min()
        if not self._tolerant or streak >= MAX_CRASHES_IN_A_ROW:
            error.add_note(
                f"Raised by {where}" + (f", which failed {streak} times in a row." if self._tolerant else ".")
            )
            raise error
        log.warning("%s raised. It is rebuilt, and its episode is cut short.", where, exc_info=error)
        self.crashes.append(Crash.of(error, where))

    def _counters(self) -> Columns:
        return {
            "returns": self.returns,
            "lengths": self.lengths,
            "steps": self._steps,
            "streak": self._streak,
            "crashed_at": self._crashed_at,
        }

    def get_state(self) -> State:
        counters = {name: array.copy() for name, array in self._counters().items()}
        backend = self._backend.get_state()
        saved = [snapshots.save(envs) for snapshots, envs in self._saving()]
        backend |= {SEPARATE: saved} if self._separate else {"snapshot": saved[0]}
        backend["entropy"] = self.entropy.get_state()
        return {"backend": backend, "inputs": self.inputs, **counters}

    def set_state(self, state: State, calls: Sequence[EnvCall] = ()) -> list[str]:
        """Returns why the restore is not exact, if it is not. Envs that are lost begin a new episode."""
        name = self._recipe.source.name
        if ("starts" in state["backend"]) != isinstance(self._backend, VectorEnvs):
            changed = "it was a vector env and is now a single one, or the other way round"
            return [f"{name} could not be restored: {changed}", *self.start(calls)]
        self.saves_separately |= is_separate(state)
        self.start()
        self._backend.calls = list(calls)
        opening, self.inputs = (
            self.inputs,
            {part: np.array(column) for part, column in state["inputs"].items()},
        )
        for counter, array in self._counters().items():
            array[:] = state[counter]
        restorer: Restorer
        if is_separate(state):
            resumed = list(zip(self._separate, map(Saved.of, state["backend"][SEPARATE]), strict=True))
            restorer = SeparateRestorer(resumed)
            saved = restorer.summary
        else:
            restorer, saved = Restorer(self.snapshots), Saved.of(state["backend"]["snapshot"])
            resumed = [(self.snapshots, saved)]
        with self._locating(ahead=0), self.entropy:
            resuming = Resuming(restorer, saved, opening, self.inputs, self.returns)
            restarted, reasons = self._backend.set_state(state["backend"], resuming)
            self._recipe.spaces.check(self.inputs)
        self.returns[restarted] = self.lengths[restarted] = 0
        for snapshots, own in resumed:
            snapshots.audit.resume(own)
            self.has_other_hashes |= own.digests is not None and own.string_hash != hash("covey")
        unrestored = [f"{name} could not be restored: {reason}" for reason in dict.fromkeys(reasons)]
        return [*unrestored, *self._inexact_because()]

    def close(self) -> None:
        self._backend.close()
