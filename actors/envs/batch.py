"""A batch of envs: steps them, checks what they give, and counts their returns."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from covey.actors.envs.agents.backend import AgentEnvs
from covey.actors.envs.agents.games import LARGEST_REWARD
from covey.actors.envs.agents.others import Masks, Others
from covey.actors.envs.agents.outcomes import Outcome
from covey.actors.envs.agents.roster import Roster
from covey.actors.envs.arrays import ArrayKind
from covey.actors.envs.backends.plain import PlainEnvs
from covey.actors.envs.backends.step import Backend, Crash, Setup, Step, Steps, Watch, running_totals
from covey.actors.envs.backends.vector import VectorEnvs
from covey.actors.envs.entropy import Entropy
from covey.actors.envs.source import EnvSource
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.actors.spaces.observations import BadValue, require
from covey.common.errors import EnvError
from covey.common.metrics import Tally
from covey.common.seeding import derive_seed
from covey.common.state import Array, Columns, concatenate

log = logging.getLogger("covey")

MAX_CRASHES_IN_A_ROW = 5
STEPS_THAT_END_A_STREAK = 1_000


@dataclass(frozen=True)
class EnvRecipe:
    source: EnvSource
    spaces: Spaces
    native: bool = False
    use_mask: bool = True
    roster: Roster | None = None
    """If the env has several agents."""
    arrays: ArrayKind = field(default_factory=ArrayKind)
    """What a vector env gives and takes."""
    steps_on_device: bool = False
    """Whether a run's actors step it on the device of its tensors."""
    needs_lasts: bool = False
    """Whether nothing may stand in for an episode's last observation, as with hindsight."""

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


def _made_first(made: list[Any], make: Callable[[int], Any]) -> Callable[..., Any]:
    """Hands out the envs that there are already, before it makes any."""
    return lambda index=0: made.pop(0) if made else make(index)


class EnvBatch:
    """`count` envs, or as many as a factory of vector envs makes. Call `reset` first.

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
        self.recipe, self._owner = recipe, owner
        self._tolerant = tolerant and not recipe.source.instance  # That cannot be rebuilt.
        self._games: AgentEnvs | None = None
        self.outcomes: list[Outcome] = []
        """Of the games that have ended, if the env has several agents, for the reader to clear in place."""
        self.entropy = Entropy(seed if entropy_seed is None else entropy_seed, first_index)
        setup = Setup(
            recipe.spaces,
            seed,
            first_index,
            recipe.use_mask,
            self._crashed,
            watch,
            self.entropy,
            once,
            recipe.needs_lasts,
        )
        with self.entropy:
            # Batches that play once follow one another, so each can have the same indices.
            self._backend = self._open(count, setup, others, share_start if once else first_index)
        self._running: Steps | None = None
        self.count = self._backend.count
        self.inputs: Columns = {}
        self.crashes: list[Crash] = []
        """The exceptions that envs were rebuilt after, for the reader to clear."""
        self.finished: list[tuple[float, int]] = []
        """The return and length of each finished episode, for the reader to clear."""
        self.returns = np.zeros(self.count)
        self.lengths, self._steps, self._streak, self._crashed_at = np.zeros((4, self.count), np.int64)

    def _open(self, count: int, setup: Setup, others: Others | None, first_env_index: int) -> Backend:
        source, roster = self.recipe.source, self.recipe.roster

        def make_new(index: int = 0) -> Any:
            seed = derive_seed(setup.seed, "factory", setup.first_index + index)
            return source.make(count, self.recipe.native, seed, first_env_index + index)

        first = make_new()
        if type(first) is SyncVectorEnv:
            # Taken out of the vector, its envs can be seeded by episode, and replayed.
            envs, first.envs = first.envs, []
            return PlainEnvs(_made_first(envs, _makers_of(first, make_new)), len(envs), setup)
        make = _made_first([first], make_new)
        if roster:
            masks, others = Masks(roster, source.mask_from, setup.use_mask), others or Others(roster)
            self._games = AgentEnvs(make, count, setup, masks, roster, self.outcomes, others, self._env_name)
            return self._games
        if isinstance(first, VectorEnv):
            return VectorEnvs(make, setup, source.autoreset)
        return PlainEnvs(make, count, setup)

    def reset(self) -> None:
        """Begin a new episode in every env."""
        with self._locating(ahead=0), self.entropy:
            self.inputs = self._backend.start()
            self.recipe.spaces.check(self.inputs)

    @property
    def envs(self) -> Sequence[Any]:
        """Each env, or the one vector env."""
        return self._backend.envs

    @property
    def is_present(self) -> Array:
        """Which columns have an agent that is to act."""
        return self._games.is_present if self._games else np.ones(self.count, np.bool_)

    def take_logged(self) -> Tally:
        """What a simulator has logged for its whole batch since the last call."""
        return self._backend.logged.take() if isinstance(self._backend, VectorEnvs) else {}

    def random_actions(self, generator: np.random.Generator) -> Array:
        """Legal ones for what the envs show."""
        return self.recipe.spaces.actions.random(self.inputs.get(MASK), self.count, generator)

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
        spaces, take_step = self.recipe.spaces, self._backend.step
        steps = self._running = Steps(length, self.inputs)
        inputs = self.inputs
        with self._locating(ahead=1), self.entropy:
            try:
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
            self._check(steps, span)
        except BadValue:  # Once more step by step, for the error to say which it was.
            for row in range(span.start, span.stop):
                with self._locating(ahead=1):
                    self._check(steps, slice(row, row + 1))
                self._count(steps, slice(row, row + 1))
            raise
        self._count(steps, span)

    def _check(self, steps: Steps, span: slice) -> None:
        """For a span of one step, an error's `row` is the env."""
        spaces, rewards = self.recipe.spaces, steps.reward[span].ravel()
        require(np.abs(rewards) <= LARGEST_REWARD, "reward", "is NaN or infinite", rewards)
        if finals := [item for step in steps.rows[span] for item in step.finals.items()]:
            try:
                spaces.check(concatenate([final for _, final in finals]))
            except BadValue as bad:
                bad.row, _ = finals[bad.row or 0]
                raise
        after = {name: grid[span.start + 1 : span.stop + 1] for name, grid in steps.inputs.items()}
        for name, part in spaces.parts.items():
            part.check(after[name].reshape(-1, *part.shape))
        if spaces.masked and self.recipe.steps_on_device:  # Elsewhere each step's are checked at once.
            spaces.choices.check_masks(np.concatenate(after[MASK]))

    def _count(self, steps: Steps, span: slice) -> None:
        valid, ended = steps.valid[span], steps.terminated[span] | steps.truncated[span]
        goes_on = valid & ~ended  # A row that is not valid lies between two episodes.
        returns = running_totals(steps.reward[span], goes_on, self.returns)
        lengths = running_totals(valid, goes_on, self.lengths)
        self._steps += valid.sum(axis=0)
        if ended.any():
            self.finished += zip(returns[ended].tolist(), lengths[ended].tolist(), strict=True)
            self._streak[ended.any(axis=0)] = 0

    @contextmanager
    def _locating(self, ahead: int) -> Iterator[None]:
        try:
            yield
        except BadValue as bad:
            raise EnvError.in_env(self._where(bad.row, ahead), bad) from None

    def _env_name(self, index: int) -> str:
        return f"{self.recipe.source.name}, env {index} of {self._owner}"

    def _where(self, index: int | None, ahead: int = 1) -> str:
        name = self.recipe.source.name
        if self._games:
            return self._games.where((index or 0) // self.recipe.team_size)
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

    def close(self) -> None:
        self._backend.close()
