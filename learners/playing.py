"""Playing episodes with a trained policy, which may have memory."""

from typing import TYPE_CHECKING, Any

import numpy as np

from covey.actors.envs.arrays import on_host
from covey.actors.player import Player
from covey.common.errors import ConfigError
from covey.common.settings import parse_count
from covey.common.state import Columns

if TYPE_CHECKING:
    from covey.learners.trained import TrainedPolicy


class PolicyPlayer:
    """Made by `TrainedPolicy.player`. It keeps the memory of one episode, or of one in each env."""

    def __init__(self, policy: "TrainedPolicy", envs: int | None) -> None:
        self._policy, self._is_batched = policy, envs is not None
        self._rows = 1 if envs is None else parse_count(envs, "envs is a whole number of at least 1", 1)
        self._player = Player(policy._module)
        self._has_acted = np.zeros(self._rows, np.bool_)

    def reset(self, ended: Any = None) -> None:
        """Forget the episode. For several envs, `ended` has a flag for each; without it, all forget."""
        flags = np.ones(self._rows, np.bool_) if ended is None else np.atleast_1d(on_host(ended))
        if flags.shape != (self._rows,) or flags.dtype != np.bool_:
            raise ConfigError(
                f"reset takes one true or false for each of {self._rows} envs, not {ended!r:.60}."
            )
        self._player.reset(flags)
        self._has_acted[flags] = False

    def act(
        self,
        observation: Any,
        mask: Any = None,
        *,
        reward: Any = None,
        greedy: bool | None = None,
        epsilon: float = 0.05,
    ) -> Any:
        """The next action, as `TrainedPolicy.act` gives it, or for several envs as `act_batch` does.

        Args:
            reward: What the previous action earned. A policy that was trained with `feed_previous` needs it.
        """
        inputs, actions = self._read(observation, mask, reward), self._policy._module.spaces.actions
        chosen = self._player.act(inputs, self._policy._noise(self._rows, greedy, epsilon)).action
        self._has_acted[:] = True
        return actions.decode(chosen) if self._is_batched else actions.unpack(actions.pack(chosen))[0]

    def value(self, observation: Any, mask: Any = None, *, reward: Any = None) -> Any:
        """As `TrainedPolicy.value`, for the observation that `act` is about to get. It remembers nothing."""
        inputs = self._read(observation, mask, reward, for_value=True)
        values = self._player.value(inputs) * self._policy._module.reward_scale()
        return values if self._is_batched else float(values[0])

    def _read(self, observation: Any, mask: Any, reward: Any, for_value: bool = False) -> Columns:
        read = self._policy._batch_inputs if self._is_batched else self._policy._inputs
        inputs, reward = read(observation, mask, for_value), on_host(reward)
        if (rows := len(next(iter(inputs.values())))) != self._rows:
            raise ConfigError(f"This player is for {self._rows} envs, and was given {rows} observations.")
        if self._policy._module.remembers_reward() and self._has_acted.any():
            rewards = np.atleast_1d(np.nan if reward is None else reward)
            if rewards.shape != (rows,) or rewards.dtype.kind not in "biuf" or not np.isfinite(rewards).all():
                raise ConfigError(
                    "This policy was trained with feed_previous, so after an episode's first step it needs "
                    f"reward=, a number for each env, and got {reward!r:.60}."
                )
            self._player.reward(np.where(self._has_acted, rewards, 0))
        return inputs
