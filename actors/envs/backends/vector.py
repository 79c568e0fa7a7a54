"""A Gymnasium vector env, in any autoreset mode. It is seeded once, as a whole."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from covey.actors.envs.adapters.foreign import FOR_SEVERAL_AGENTS
from covey.actors.envs.arrays import ArrayKind, on_host
from covey.actors.envs.backends.autoreset import Vector, declared_mode, mode_of
from covey.actors.envs.backends.batch_means import BatchMeans
from covey.actors.envs.backends.seeded import close_quietly
from covey.actors.envs.backends.step import Resuming, Setup, Step
from covey.actors.envs.backends.vector_info import info_of, last_info, last_observation, own_info, row_in
from covey.actors.envs.calls import EnvCall, repeat
from covey.actors.envs.restore.saved import WAY_OUT
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError
from covey.common.seeding import derive_seed
from covey.common.state import Array, Columns, State, take


class _CopiesItsLast(gym.Wrapper[Any, Any, Any, Any]):
    """Copies an episode's last observation and mask, which a SAME_STEP reset could overwrite."""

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


def lacking_last(env: int | None = None) -> BadValue:
    advice = "her needs the goal that an episode's last step achieved. In Isaac Lab, set compute_final_obs"
    return BadValue("info['final_obs']", f"is missing, and {advice}", env)


def start_seed(seed: int, first_index: int = 0, starts: int = 1) -> int:
    """By default, that of a run's very first reset."""
    return derive_seed(seed, "vector", first_index, starts)


class VectorEnvs:
    def __init__(self, make: Callable[[], Vector], setup: Setup, autoreset: str | None) -> None:
        self._make, self._seed, self._first_index = make, setup.seed, setup.first_index
        self._spaces, self._entropy, self._use_mask = setup.spaces, setup.entropy, setup.use_mask
        self._on_crash, self._watch, self._once = setup.on_crash, setup.watch, setup.once
        self.is_watched, self.logged, self._arrays = setup.watch is not None, BatchMeans(), ArrayKind()
        self._env, self._needs_lasts = self._build(), setup.needs_lasts
        self.count, self.mode = self._env.num_envs, mode_of(self._env, autoreset)
        self._starts = 0
        self.calls: list[EnvCall] = []
        self.resetting = np.zeros(self.count, np.bool_)
        self._shown: Columns = {}
        """With SAME_STEP autoreset, the inputs before the next step."""

    @property
    def envs(self) -> list[Vector]:
        return [self._env]

    def _build(self) -> Vector:
        env = self._make()
        inner = env.unwrapped
        if declared_mode(env) is AutoresetMode.SAME_STEP:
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
        self.resetting = np.zeros(self.count, np.bool_)
        while True:  # Ends when the reset works or `on_crash` raises.
            self._starts += 1
            self._entropy.begin(0, self._starts)
            try:
                observation, info = self._env.reset(seed=self._start_seed())
            except Exception as error:
                self._rebuild(error)
            else:
                self._arrays, (observation, info) = (
                    ArrayKind.found_in(observation),
                    on_host((observation, info)),
                )
                return self._remember(self._read(inputs, observation, info, self.resetting))

    def _remember(self, inputs: Columns) -> Columns:
        if self.mode is AutoresetMode.SAME_STEP:
            self._shown = {name: rows.copy() for name, rows in inputs.items()}
        return inputs

    def _start_seed(self) -> int:
        return start_seed(self._seed, self._first_index, self._starts)

    def stands_at(self, inputs: Columns, ended: Array) -> None:
        """After steps that were taken past this backend, on the env's own device."""
        self.resetting = ended & (self.mode is AutoresetMode.NEXT_STEP)
        self._remember(inputs)

    def restart(self, error: Exception) -> Columns:
        """After the env has raised in such a step."""
        self._rebuild(error)
        return self.start()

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
                spaces.write_mask(inputs, index, info_of(info, index, MASK), needs_no_mask[index])
        return inputs

    def step(self, chosen: Array, step: Step) -> None:
        actions = self._arrays.of(self._spaces.actions.decode(chosen))
        try:
            observation, reward, terminated, truncated, info = on_host(self._env.step(actions))
        except Exception as error:
            return self._restart(error, step)
        if np.shape(reward) != (self.count,):
            advice = f". {FOR_SEVERAL_AGENTS}" * (math.prod(np.shape(reward)[1:]) > 1)
            raise BadValue("reward", f"has shape {np.shape(reward)}, not ({self.count},){advice}")
        valid = np.logical_not(self.resetting, out=step.valid)
        terminated, truncated = np.asarray(terminated), np.asarray(truncated)  # They may be tensors.
        ended = np.logical_or(terminated, truncated) & valid
        terminated = np.logical_and(terminated, valid, out=step.terminated)
        np.logical_xor(ended, terminated, out=step.truncated)
        np.copyto(step.reward, reward, "unsafe", where=valid)
        same_step = self.mode is AutoresetMode.SAME_STEP
        inputs = self._read(step.inputs, observation, info, self.resetting if same_step else terminated)
        if self._watch:
            self.show(chosen, observation, step, info, valid)
        if self._arrays.library != "numpy" and not self._once:
            self.logged.add(info)
        if self.mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
        elif same_step:
            step.finals = {
                index: self._final(info, index, terminated[index]) for index in np.flatnonzero(ended).tolist()
            }
            self._remember(inputs)
        elif ended.any():
            step.finals = {int(index): take(inputs, [index]) for index in np.flatnonzero(ended)}
            try:
                observation, info = on_host(self._env.reset(options={"reset_mask": ended.copy()}))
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

    def _final(self, info: Mapping[str, Any], index: int, terminated: bool) -> Columns:
        """Without the last observation or its mask, the inputs before the step stand in for them."""
        spaces, observation = self._spaces, last_observation(info, index)
        mask = (last_info(info, index) or {}).get(MASK) if self._use_mask else None
        if observation is None and self._needs_lasts:
            raise lacking_last(index)
        if observation is None or (spaces.masked and mask is None and not terminated):
            final = take(self._shown, [index])
            for name in spaces.parts if spaces.frame_stack > 1 else ():  # A stack has to move on by a frame.
                final[name] = np.concatenate([final[name][:, 1:], final[name][:, -1:]], axis=1)
            return final
        final = spaces.empty(1)
        try:
            spaces.write(final, 0, observation, mask, terminated)
        except BadValue as bad:
            bad.row = index
            raise
        return final

    def show(
        self, chosen: Array, observations: Any, step: Step, info: Mapping[str, Any], rows: Array
    ) -> None:
        """Have the metrics measure the flagged `rows` of a step."""
        assert self._watch is not None
        actions = self._spaces.actions.unpack(self._spaces.actions.pack(chosen))
        for index in np.flatnonzero(rows).tolist():
            observation, own = row_in(observations, index), None
            ended = bool(step.terminated[index] or step.truncated[index])
            if ended and self.mode is AutoresetMode.SAME_STEP:
                last, own = last_observation(info, index), last_info(info, index)
                observation = observation if last is None else last
            own = own_info(info, index) if own is None else own
            self._watch(actions[index], observation, float(step.reward[index]), ended, own)

    def get_state(self) -> State:
        return {"starts": self._starts, "resetting": self.resetting.copy()}

    def set_state(self, state: State, resuming: Resuming) -> tuple[list[int], list[str]]:
        """A vector env has no seed for each episode, so nothing of it can be replayed."""
        restorer, saved, inputs = resuming.restorer, resuming.saved, resuming.inputs
        self._starts = state["starts"]
        self.resetting = np.array(state["resetting"]) & (self.mode is AutoresetMode.NEXT_STEP)
        self._remember(inputs)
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

    def go_on_from(self, state: State) -> None:
        """Its one reset has been made already."""

    def close(self) -> None:
        close_quietly(self._env)
