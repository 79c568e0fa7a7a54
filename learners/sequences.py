"""Overlapping sequences for a replay, each with the memory that the actor had at its start."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from covey.actors.rollout import MEMORY, PREVIOUS, STARTS, Rollout
from covey.common.state import Array, Columns, State, concatenate, take
from covey.learners.adders import new_frames
from covey.learners.replay.spec import Push


class SequenceAdder:
    """An item is `length` steps of an env's frames, so `length + 1` frames. One begins every `period` frames.

    Sequences run on through the ends of episodes. Beside its observation, a frame has the `ACTION`, `REWARD`
    and `TERMINATED` of the step that led to it, and `STARTS` if none did. So an episode's last frame is
    followed by one that starts, and is no step itself. With `previous`, a frame also has that many of the
    memory's last columns, as `PREVIOUS`. `depth` and `stacked` are as for `NStepAdder`.
    """

    ACTION, REWARD, TERMINATED = "sequence.action", "sequence.reward", "sequence.terminated"
    STARTS = STARTS

    def __init__(
        self,
        streams: Array,
        length: int,
        period: int,
        depth: int = 1,
        stacked: Collection[str] = (),
        previous: int = 0,
    ) -> None:
        self._streams, self._length, self._period, self._previous = streams, length, period, previous
        self._depth, self._stacked = depth, stacked if depth > 1 else ()
        self._frames_sent = np.zeros(len(streams), np.int64)
        self._waiting: Columns = {}
        """The items that have begun, and whose last frame is yet to come."""

    def add(self, rollout: Rollout) -> Push:
        assert rollout.memory is not None
        frames, seen = new_frames(rollout, self._streams, self._frames_sent, self._depth, self._stacked)
        self._frames_sent = frames.first + frames.counts
        envs = np.repeat(np.arange(len(self._streams)), frames.counts)
        offsets = np.cumsum(frames.counts) - self._frames_sent
        numbers, reached = np.arange(len(envs)) - offsets[envs], (seen + 1 + offsets)[rollout.valid]

        def by_frame(grid: Array) -> Array:
            column = np.zeros((len(envs), *grid.shape[2:]), grid.dtype)
            column[reached] = grid[rollout.valid]
            return column

        memory = by_frame(rollout.memory[1:])
        steps = {
            self.ACTION: rollout.action,
            self.REWARD: rollout.reward,
            self.TERMINATED: rollout.terminated,
        }
        columns = {name: by_frame(grid) for name, grid in steps.items()} | {STARTS: ~by_frame(rollout.valid)}
        if self._previous:
            columns[PREVIOUS] = memory[:, -self._previous :]
        # A stream's first whole observation ends at frame depth - 1.
        begins = (numbers >= self._depth - 1) & ((numbers - self._depth + 1) % self._period == 0)
        begun = take({"env": envs, "frame": numbers, MEMORY: memory}, begins)
        return Push(self._complete(begun), replace(frames, columns=frames.columns | columns))

    def _complete(self, begun: Columns) -> Columns:
        items = concatenate([self._waiting, begun]) if self._waiting else begun
        is_whole = items["frame"] + self._length < self._frames_sent[items["env"]]
        items, self._waiting = take(items, is_whole), take(items, ~is_whole)
        return {
            "stream": self._streams[items.pop("env")],
            "next_frame": items["frame"] + self._length,
            **items,
        }

    def get_state(self) -> State:
        return {"frames_sent": self._frames_sent, "waiting": self._waiting}

    def set_state(self, state: State) -> None:
        self._frames_sent = np.array(state["frames_sent"])
        self._waiting = {name: np.array(column) for name, column in state["waiting"].items()}
