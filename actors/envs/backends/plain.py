"""Ordinary Gymnasium envs, stepped one after another."""

import collections
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from covey.actors.envs.adapters.foreign import FOR_SEVERAL_AGENTS
from covey.actors.envs.backends.seeded import MAX_LOGGED_ACTIONS, WENT_ANOTHER_WAY, SeededEnvs
from covey.actors.envs.backends.step import Resuming, Setup, Step
from covey.actors.envs.calls import repeat
from covey.actors.spaces.actions import MASK
from covey.actors.spaces.observations import BadValue
from covey.common.state import Array, Columns, State, take

_NUMBERS = frozenset({float, int, np.float32, np.float64})

Env = gym.Env[Any, Any]


def _bad_result(result: Any, index: int) -> BadValue:
    reward = result[1] if isinstance(result, tuple) and len(result) > 1 else None
    if isinstance(reward, list | tuple | dict) or getattr(reward, "shape", None):
        problem = (
            f"has several entries, {reward!r:.60}, where a Gymnasium env gives one number. "
            f"{FOR_SEVERAL_AGENTS}. If they are parts of one reward, add them up in a wrapper"
        )
        return BadValue("reward", problem, index)
    problem = "must be (observation, one number, terminated, truncated, info)"
    return BadValue("the result of step, or its reward,", problem, index)


class PlainEnvs(SeededEnvs):
    def __init__(self, make: Callable[[int], Env], count: int, setup: Setup) -> None:
        super().__init__(make, count, setup)
        self.count, self._mask_key = count, MASK if setup.use_mask else None
        self._playing = list(range(count))
        self._clock = 0
        self._began = [0] * count
        self._actions: collections.deque[Array] = collections.deque()

    def _seed_spaces(self, index: int, env: Env) -> None:
        for name in ("observation_space", "action_space"):
            getattr(env.unwrapped, name, getattr(env, name)).seed(self._derive(index, name))

    def _steps_taken(self, index: int) -> int:
        return self._clock - self._began[index]

    def start(self) -> Columns:
        inputs = self._spaces.empty(self.count)
        for index in range(self.count):
            self._begin(index, inputs)
        return inputs

    def _begin(self, index: int, inputs: Columns) -> None:
        self._began[index] = self._clock
        self._called_at[index].clear()
        while True:  # Ends when the reset works or `on_crash` raises.
            self._episode[index] += 1
            try:
                result = self._reset(index)
            except Exception as error:
                self._rebuild(index, error)
            else:
                self._write(inputs, index, index, *result)
                return

    def _write(
        self, inputs: Columns, row: int, index: int, observation: Any, info: Any, over: bool = False
    ) -> None:
        try:
            if not isinstance(info, dict):
                raise BadValue("info", f"is a {type(info).__name__}, not a dict")
            self._spaces.write(inputs, row, observation, info.get(self._mask_key), over)
        except BadValue as bad:
            bad.row = index
            raise

    def _rebuild(self, index: int, error: Exception) -> None:
        self._on_crash([index], error)
        self._replace(index, self.calls)

    def step(self, chosen: Array, step: Step) -> None:
        self._log_actions(packed := self._spaces.actions.pack(chosen))
        actions = self._spaces.actions.unpack(packed)
        envs, entropy, watch, mask_key = self._envs, self._entropy, self._watch, self._mask_key
        rewards = step.reward
        # The usual observation, one array of its space's own type, goes straight into its row.
        column = step.inputs.get("observation")
        shape, dtype = (
            (None, None) if column is None or self._spaces.masked else (column.shape[1:], column.dtype)
        )
        if len(self._playing) < self.count:
            self._fill_idle(step)
        for index in self._playing:
            entropy.env = index
            try:
                result = envs[index].step(actions[index])
            except Exception as error:
                step.valid[index] = False
                self._rebuild(index, error)
                self._begin(index, step.inputs)
                continue
            try:
                observation, reward, terminated, truncated, info = result
                rewards[index] = reward if type(reward) in _NUMBERS else np.asarray(reward).item() + 0.0
                ended = bool(terminated or truncated)
            except (TypeError, ValueError, OverflowError):
                raise _bad_result(result, index) from None
            if watch:
                watch(actions[index], observation, float(rewards[index]), ended, info)
            if ended:
                self._end(index, step, observation, info, bool(terminated))
            elif (
                type(observation) is np.ndarray
                and observation.dtype is dtype
                and observation.shape == shape
                and type(info) is dict
                and mask_key not in info
            ):
                column[index] = observation  # type: ignore[index]
            else:
                self._write(step.inputs, index, index, observation, info)

    def _end(self, index: int, step: Step, observation: Any, info: Any, terminated: bool) -> None:
        (step.terminated if terminated else step.truncated)[index] = True
        step.finals[index] = self._spaces.empty(1)
        self._write(step.finals[index], 0, index, observation, info, terminated)
        if self._once:
            self._playing = [other for other in self._playing if other != index]
            self._fill_idle(step)
        else:
            self._begin(index, step.inputs)

    def _fill_idle(self, step: Step) -> None:
        """Give envs that have played their one episode a row that passes the checks."""
        idle = np.ones(self.count, np.bool_)
        idle[self._playing] = False
        step.valid[idle & ~(step.terminated | step.truncated)] = False
        for name, part in self._spaces.parts.items():
            if part.start is not None:
                step.inputs[name][idle] = part.start

    def _log_actions(self, actions: Array) -> None:
        self._clock += 1
        self._actions.append(actions.copy())  # An env may change the action that it is given.
        if not self._clock % 32:
            self._trim_actions()

    def _trim_actions(self) -> None:
        needed = min(self._clock - min(self._began), MAX_LOGGED_ACTIONS)
        for _ in range(len(self._actions) - needed):
            self._actions.popleft()

    def get_state(self) -> State:
        self._trim_actions()
        history = np.array(self._actions)
        envs = []
        for index in range(self.count):
            episode, length = self._episode_state(index), self._steps_taken(index)
            if length <= len(history):
                episode["actions"] = history[len(history) - length :, index] if length else []
            envs.append(episode)
        return {"envs": envs}

    def set_state(self, state: State, resuming: Resuming) -> tuple[list[int], list[str]]:
        episodes, inputs = state["envs"], resuming.inputs

        def play_again(index: int, is_reset: bool) -> str | None:
            shown = take(resuming.opening, [index]) if is_reset else None
            return self._replay(index, episodes[index], shown, inputs, float(resuming.returns[index]))

        restarted, reasons = self._restore(state, resuming, play_again)
        self._clock = max(episode["length"] for episode in episodes)
        self._began = [self._clock - episode["length"] for episode in episodes]
        for index in restarted:
            self._begin(index, inputs)
        self._restore_action_log(
            [
                [] if index in restarted else episode.get("actions", [])
                for index, episode in enumerate(episodes)
            ]
        )
        return restarted, reasons

    def _replay(
        self, index: int, episode: State, shown: Columns | None, inputs: Columns, earned: float
    ) -> str | None:
        """Play the episode again from its seed. Returns what went wrong, if anything.

        `shown` is the first observation, if the env has already been reset for this episode.
        """
        env, total, seen = self._envs[index], 0.0, shown or self._spaces.empty(1)
        self._entropy.env, calls = index, self._calls_in_episode(index)
        try:
            if shown is None:
                self._write(seen, 0, index, *self._reset(index))
            for step, action in enumerate(self._spaces.actions.unpack(np.array(episode["actions"]))):
                repeat(calls.pop(step, ()), env)
                observation, reward, terminated, truncated, info = env.step(action)
                total += np.asarray(reward).item()
                if terminated or truncated:
                    return WENT_ANOTHER_WAY
            if len(episode["actions"]):
                self._write(seen, 0, index, observation, info)
        except Exception as error:  # The actions may be illegal without the state that is put back next.
            return f"replaying its actions raised {error!r}"
        finally:  # The calls after the last step, and any that a replay that went wrong did not reach.
            repeat([call for rest in calls.values() for call in rest], env)
        same = total == earned and all(np.array_equal(seen[name][0], inputs[name][index]) for name in seen)
        return None if same else WENT_ANOTHER_WAY

    def _restore_action_log(self, logs: list[Any]) -> None:
        """Rebuild the shared action history from each env's own, aligned at the newest."""
        longest = max(logs, key=len)
        self._actions.clear()
        if len(longest):
            history = np.zeros((len(longest), self.count, *longest.shape[1:]), longest.dtype)
            for index, actions in enumerate(logs):
                if len(actions):
                    history[-len(actions) :, index] = actions
            self._actions.extend(history)
