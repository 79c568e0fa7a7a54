"""A Gymnasium vector env, in any autoreset mode. It is seeded once, as a whole."""

import copy
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from covey.actors.envs.calls import EnvCall, repeat
from covey.actors.envs.entropy import Entropy
from covey.actors.envs.episodes import close_quietly
from covey.actors.envs.restore.restoring import Restorer
from covey.actors.envs.restore.saved import WAY_OUT, Saved
from covey.actors.envs.step import OnCrash, Step, Watch
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError
from covey.common.seeding import derive_seed
from covey.common.state import Array, Columns, State, take

Vector = VectorEnv[Any, Any, Any]


def _autoreset_mode(env: Vector) -> AutoresetMode:
    # Gymnasium 1.2 writes the mode into a metadata dict that other envs share, so that comes second.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


class _CopiesItsLast(gym.Wrapper[Any, Any, Any, Any]):
    """Copies an episode's last observation and mask, which SAME_STEP autoreset would let a reset overwrite.

    Checkpoints hold this class's name.
    """

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = (
                copy.deepcopy(observation),
                info | copy.deepcopy({MASK: info[MASK]} if MASK in info else {}),
            )
        return observation, reward, terminated, truncated, info


def _reuses_memory(env: gym.Env[Any, Any], spaces: Spaces) -> bool:
    """Whether a reset changes an observation that the env has already handed out."""
    with closing(env):
        _, info = env.reset(seed=0)
        env.action_space.seed(0)
        mask = (
            {"mask": np.asarray(info[MASK], np.int8)} if MASK in info and env.action_space.shape == () else {}
        )
        observation, *_ = env.step(env.action_space.sample(**mask))
        before = copy.deepcopy(observation)
        env.reset(seed=1)
    return any(
        not np.array_equal(part.read(observation), part.read(before)) for part in spaces.parts.values()
    )


class VectorEnvs:
    def __init__(
        self,
        make: Callable[[], Vector],
        spaces: Spaces,
        seed: int,
        first_index: int,
        use_mask: bool,
        on_crash: OnCrash,
        watch: Watch | None,
        entropy: Entropy,
    ) -> None:
        self._entropy = entropy
        self._make, self._spaces, self._seed, self._first_index = make, spaces, seed, first_index
        self._use_mask, self._on_crash, self._watch = use_mask, on_crash, watch
        self._env = self._build()
        self.count, self._mode = self._env.num_envs, _autoreset_mode(self._env)
        self._starts = 0
        self.calls: list[EnvCall] = []
        self._resetting = np.zeros(self.count, np.bool_)

    @property
    def envs(self) -> list[Vector]:
        return [self._env]

    def _build(self) -> Vector:
        env = self._make()
        inner = env.unwrapped
        if _autoreset_mode(env) is AutoresetMode.SAME_STEP:
            if isinstance(inner, SyncVectorEnv):
                inner.envs = [_CopiesItsLast(single) for single in inner.envs]
            elif isinstance(inner, AsyncVectorEnv) and _reuses_memory(inner.env_fns[0](), self._spaces):
                close_quietly(env)
                raise ConfigError(
                    "This env returns the same array at every step, so AsyncVectorEnv's SAME_STEP autoreset "
                    "overwrites each episode's last observation. Return a copy, or use another mode."
                )
        return env

    def start(self) -> Columns:
        return self._start(self._spaces.empty(self.count))

    def _start(self, inputs: Columns) -> Columns:
        self._resetting = np.zeros(self.count, np.bool_)
        while True:  # Ends when the reset works or `on_crash` raises.
            self._starts += 1
            self._entropy.begin(0, self._starts)
            try:
                observation, info = self._env.reset(seed=self._start_seed())
            except Exception as error:
                self._rebuild(error)
            else:
                return self._read(inputs, observation, info, self._resetting)

    def _start_seed(self) -> int:
        return derive_seed(self._seed, "vector", self._first_index, self._starts)

    def _rebuild(self, error: Exception) -> None:
        self._on_crash(list(range(self.count)), error)
        self._replace()

    def _replace(self) -> None:
        close_quietly(self._env)
        self._env = self._build()
        repeat(self.calls, self._env, self._start_seed())

    def keep(self, call: EnvCall) -> None:
        self.calls.append(call)

    def _read(
        self, inputs: Columns, observation: Any, info: Mapping[str, Any], needs_no_mask: Array
    ) -> Columns:
        spaces = self._spaces
        for name, part in spaces.parts.items():
            inputs[name][...] = part.read(observation, (self.count,))
        if spaces.masked or (self._use_mask and MASK in info):
            for index in range(self.count):
                spaces.write_mask(inputs, index, _info_of(info, index, MASK), needs_no_mask[index])
        return inputs

    def step(self, chosen: Array, step: Step) -> None:
        actions = self._spaces.actions.decode(chosen)
        try:
            observation, reward, terminated, truncated, info = self._env.step(actions)
        except Exception as error:
            return self._restart(error, step)
        if np.shape(reward) != (self.count,):
            raise BadValue("reward", f"has shape {np.shape(reward)}, not ({self.count},)")
        valid = np.logical_not(self._resetting, out=step.valid)
        terminated, truncated = np.asarray(terminated), np.asarray(truncated)  # They may be tensors.
        ended = np.logical_or(terminated, truncated) & valid
        terminated = np.logical_and(terminated, valid, out=step.terminated)
        np.logical_xor(ended, terminated, out=step.truncated)
        np.copyto(step.reward, reward, "unsafe", where=valid)
        same_step = self._mode is AutoresetMode.SAME_STEP
        inputs = self._read(step.inputs, observation, info, self._resetting if same_step else terminated)
        if self._watch:
            self._show(self._watch, chosen, observation, step, info)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif same_step:
            step.finals = {
                int(index): self._final(info, index, terminated[index]) for index in np.flatnonzero(ended)
            }
        elif ended.any():
            step.finals = {int(index): take(inputs, [index]) for index in np.flatnonzero(ended)}
            try:
                observation, info = self._env.reset(options={"reset_mask": ended.copy()})
            except Exception as error:
                return self._restart(error, step)
            for name, column in self._read(self._spaces.empty(self.count), observation, info, ~ended).items():
                inputs[name][ended] = column[ended]

    def _restart(self, error: Exception, step: Step) -> None:
        """Whatever the step has given so far is dropped."""
        step.reward[:] = step.terminated[:] = step.truncated[:] = step.valid[:] = False
        step.finals.clear()
        self._rebuild(error)
        self._start(step.inputs)

    def _final(self, info: Mapping[str, Any], index: Any, terminated: bool) -> Columns:
        if "final_obs" not in info:
            raise BadValue("info['final_obs']", "is missing, which SAME_STEP autoreset requires", int(index))
        mask = _info_of(info.get("final_info", {}), index, MASK) if self._use_mask else None
        final = self._spaces.empty(1)
        try:
            self._spaces.write(final, 0, info["final_obs"][index], mask, terminated)
        except BadValue as bad:
            bad.row = int(index)
            raise
        return final

    def _show(
        self, watch: Watch, chosen: Array, observations: Any, step: Step, info: Mapping[str, Any]
    ) -> None:
        actions = self._spaces.actions.unpack(self._spaces.actions.pack(chosen))
        for index, observation in enumerate(iterate(self._env.observation_space, observations)):
            if step.valid[index]:
                ended, source = bool(step.terminated[index] or step.truncated[index]), info
                if ended and self._mode is AutoresetMode.SAME_STEP:
                    observation, source = info["final_obs"][index], info.get("final_info", {})
                watch(actions[index], observation, float(step.reward[index]), ended, _own_info(source, index))

    def get_state(self) -> State:
        return {"starts": self._starts, "resetting": self._resetting.copy()}

    def set_state(
        self,
        state: State,
        restorer: Restorer,
        saved: Saved,
        opening: Columns,
        inputs: Columns,
        returns: Array,
    ) -> tuple[list[int], list[str]]:
        """A vector env has no seed for each episode, so nothing of it can be replayed."""
        self._starts, self._resetting = state["starts"], np.array(state["resetting"])
        self._entropy.set_state(0, self._starts, state["entropy"])
        (env,) = saved.envs
        if saved.state_dicts:  # A call may have changed what the env's own state leaves out.
            repeat(self.calls, self._env)
        problem = env.unsaved or env.hidden or env.simulator or restorer.restore(self.envs, saved).get(0)
        if problem is None:
            return [], [
                reason for found in restorer.differences(self.envs, saved).values() for reason in found
            ]
        self._replace()
        inputs.update(self.start())
        return list(range(self.count)), [f"it is a vector env, and {problem}. {WAY_OUT}"]

    def close(self) -> None:
        close_quietly(self._env)


def _info_of(info: Mapping[str, Any], index: Any, key: str) -> Any:
    """One env's value in a vector env's info, where `_key` says which envs gave one."""
    given = info.get(f"_{key}")
    if key not in info or (given is not None and not given[index]):
        return None
    value = info[key]
    if isinstance(value, Mapping):
        return _own_info(value, index)
    return value[index] if isinstance(value, np.ndarray | list | tuple) else value


def _own_info(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    values = {key: _info_of(info, index, key) for key in info if not str(key).startswith("_")}
    return {key: value for key, value in values.items() if value is not None}
