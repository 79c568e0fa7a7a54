"""Playing episodes to keep them, one after another, so that each one's rows lie together."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial

import numpy as np

from covey.actors.envs.backends.step import Step
from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.evaluation import Evaluation, Playable, lineup_for
from covey.actors.noise import NormalNoise
from covey.actors.player import Choice, Player
from covey.actors.policies.q_policy import QPolicy
from covey.actors.rivals import Chooser
from covey.actors.scripted import Scripted
from covey.actors.scripted_player import ScriptedPlayer
from covey.actors.spaces.actions import MASK
from covey.common.seeding import derive_seed
from covey.common.state import Array, Columns, stack, take
from covey.learners.data.schema import NEXT, rows_per_batch


class Recorder:
    """With `epsilon` None it plays greedily. Otherwise the policy explores, DQN with that chance."""

    def __init__(
        self,
        policy: Playable,
        recipe: EnvRecipe,
        seed: int,
        epsilon: float | None,
        opponent: Chooser | None = None,
    ) -> None:
        self._others = lineup_for(policy, recipe, opponent, epsilon)
        self._recipe, self._seed, self._epsilon = recipe, seed, epsilon
        self._policy = policy
        self._returns: list[float] = []
        self._lengths: list[int] = []
        self._capped = 0

    @property
    def played(self) -> Evaluation:
        return Evaluation(tuple(self._returns), tuple(self._lengths), self._capped)

    def batches(self, episodes: int, max_steps: int) -> Generator[Columns, None, None]:
        # Of a vector env that insists on several, the first is recorded.
        envs = EnvBatch(
            self._recipe,
            1,
            derive_seed(self._seed, "record"),
            "the recording",
            tolerant=False,
            others=self._others,
        )
        with closing(envs):
            envs.reset()
            self._begin(envs)
            rows = (row for _ in range(episodes) for row in self._episode(envs, max_steps))
            while batch := list(itertools.islice(rows, rows_per_batch(self._recipe.spaces))):
                yield stack(batch)

    def _begin(self, envs: EnvBatch) -> None:
        policy, seed = self._policy, self._seed
        self._player: Player | ScriptedPlayer
        if isinstance(policy, Scripted):
            self._player = ScriptedPlayer(policy, envs, seed, 0, once=False)
            return
        source = None if self._epsilon is None else NormalNoise(derive_seed(seed, "record", "noise"))
        self._player = Player(policy, source, same_bits=True)  # A fit compares its log-probabilities.
        self._greedy = Player(policy, same_bits=True)

    def _episode(self, envs: EnvBatch, max_steps: int) -> Iterator[Columns]:
        """The first column's rows come as they are played, and those of its teammates afterwards."""
        team, name = self._recipe.team_size, f"{self._seed}-{len(self._returns)}"
        later, lives = list[Columns](), [0] * team  # An agent that comes back plays another episode.
        earned, lengths = defaultdict[tuple[int, int], float](float), Counter[tuple[int, int]]()
        for taken, (seen, choice, step, log_prob) in enumerate(self._steps(envs), 1):
            has_ended = (step.terminated | step.truncated)[:team]
            is_over = bool(envs.outcomes) if self._recipe.roster else has_ended[0]
            is_capped = taken == max_steps and not is_over
            for column in np.flatnonzero(step.valid[:team]).tolist():
                final = step.finals.get(column)
                after = take(step.inputs, column) if final is None else take(final, 0)
                flags = {
                    "terminated": step.terminated,
                    "truncated": step.truncated | (is_capped & ~step.terminated),
                }
                row = take(seen | flags | {"action": choice.action, "reward": step.reward}, column)
                row |= {NEXT + key: value for key, value in after.items()}
                row |= log_prob(column)
                part = (column, life := lives[column])
                episode = (f"{name}-{column}" if team > 1 else name) + (f".{life}" if life else "")
                row |= {"episode": np.array(episode), "step": np.array(lengths[part])}
                earned[part], lengths[part] = earned[part] + float(step.reward[column]), lengths[part] + 1
                lives[column] += bool(has_ended[column])
                if column:
                    later.append(row)
                else:
                    yield row
            if is_capped:
                self._capped += int((step.valid[:team] & ~has_ended).sum())
                envs.reset()
                self._player.reset(np.ones(envs.count, np.bool_))
            if is_over or is_capped:
                break
        yield from sorted(later, key=lambda row: str(row["episode"]))
        self._returns += [earned[part] for part in sorted(lengths)]
        self._lengths += [lengths[part] for part in sorted(lengths)]

    def _steps(self, envs: EnvBatch) -> Iterator[tuple[Columns, Choice, Step, Callable[[int], Columns]]]:
        envs.outcomes.clear()
        player = self._player
        while True:  # Ends with the reader's episode.
            seen, log_prob = envs.inputs, _unknown
            if isinstance(player, Player):
                memory, noise = player.memory, player.draw_noise(np.full(envs.count, self._epsilon or 0.0))
                choice = player.act(seen, noise)
                log_prob = partial(self._log_prob, player, seen, memory, noise, choice)
            else:
                choice = player.act(seen)
            player.observe(step := envs.step(choice.action))
            if step.valid[: self._recipe.team_size].any():  # Else it is an autoreset.
                yield seen, choice, step, log_prob

    def _log_prob(
        self, player: Player, inputs: Columns, memory: Array | None, noise: Array, choice: Choice, row: int
    ) -> Columns:
        """The log-probability with which that row's action was chosen, if it is known."""
        policy, is_greedy = player.policy, not noise[row].any()
        if self._epsilon is None:  # A greedy Box action is a point, which has no density.
            return {} if policy.spaces.actions.has_box else {"log_prob": np.zeros(())}
        if not isinstance(policy, QPolicy):
            extras = player.extras([choice])
            return {name: rows[0, row] for name, rows in extras.items() if name == "log_prob"}
        self._greedy.memory = memory
        is_best = is_greedy or bool(choice.action[row] == self._greedy.act(inputs).action[row])
        legal = int(inputs[MASK][row].sum()) if MASK in inputs else policy.noise_size
        return {"log_prob": np.array(math.log(self._epsilon / legal + (1 - self._epsilon) * is_best))}


def _unknown(row: int) -> Columns:
    """The user's own policy does not say how likely its action was."""
    return {}
