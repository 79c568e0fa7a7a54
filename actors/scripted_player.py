"""The user's own policy in the seats that are scored or recorded, in place of a `Player`."""

from collections.abc import Iterator

import numpy as np

from covey.actors.envs.backends.step import Step
from covey.actors.envs.batch import EnvBatch
from covey.actors.player import Choice
from covey.actors.scripted import Scripted
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.actors.spaces.nesting import leaves, nest
from covey.common.seeding import derive_generator
from covey.common.state import Array, Columns, take


class ScriptedPlayer:
    """It is asked only for rows in which an agent is to act."""

    def __init__(self, policy: Scripted, envs: EnvBatch, seed: int, first: int, once: bool) -> None:
        """`first` is the number of its first row. With `once`, each env plays one episode."""
        self._policy, self._envs, self._once = policy, envs, once
        self._generators = [derive_generator(seed, "policy", first + row) for row in range(envs.count)]
        self._playing: dict[int, Scripted] = {}
        self._is_over = np.zeros(envs.count, np.bool_)

    def act(self, inputs: Columns, noise: Array | None = None) -> Choice:
        envs, spaces = self._envs, self._envs.recipe.spaces
        chosen = list(envs.random_actions(np.random.default_rng(0)))
        for row in np.flatnonzero(envs.is_present & ~self._is_over).tolist():
            if row not in self._playing:
                self._playing[row] = self._policy.begin()
            seen = take(inputs, row)
            observation = nest(spaces.observation_space, _leaves_of(seen, spaces))
            action = self._playing[row].choose(
                observation, seen.get(MASK), spaces.actions, self._generators[row]
            )
            chosen[row] = action[0]
        actions = np.array([np.ravel(one) for one in chosen])
        return Choice(actions[:, 0] if actions.dtype.kind == "i" and actions.shape[1] == 1 else actions, None)

    def observe(self, step: Step) -> None:
        ended = step.terminated | step.truncated
        self.reset(ended | ~step.valid)
        if self._once and not self._envs.recipe.roster:  # An agent may come back.
            self._is_over |= ended

    def reset(self, rows: Array) -> None:
        """Forget the episodes of the flagged rows."""
        self._playing = {row: policy for row, policy in self._playing.items() if not rows[row]}


def _leaves_of(seen: Columns, spaces: Spaces) -> Iterator[object]:
    """As the env gave them."""
    names = {part.path: name for name, part in spaces.parts.items()}
    for path, space in leaves(spaces.observation_space, "observation").items():
        value = np.array(seen[names[path]] if path in names else np.zeros(space.shape or ()), space.dtype)
        yield value if space.shape else value[()]
