"""Overlapping sequences for a replay, each with the memory that the actor had at its start."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from covey.actors.rollout import MEMORY, PREVIOUS, STARTS, Rollout
from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError
from covey.common.state import Array, Columns, State, concatenate, take
from covey.learners.adders import NStepAdder, new_frames, successors_in
from covey.learners.algorithm import Algorithm
from covey.learners.memory import MemorySettings
from covey.learners.replay.spec import Frames, Push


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
        return self._push(*self._frames(rollout))

    def add_whole(self, rollout: Rollout) -> Push:
        """For one env's rollout that stands alone. Frames that are no steps pad it, so that each step comes
        after some sequence's burn-in. If its memory is only the `previous` columns, the items have none.
        """
        frames, memory = self._frames(replace(rollout, continues=np.zeros_like(rollout.continues)))
        widths = self._length - self._period, self._period

        def padded(name: str, column: Array) -> Array:
            if name == STARTS:
                return np.pad(column, widths, constant_values=True)
            return np.pad(column, [widths, *[(0, 0)] * (column.ndim - 1)], "edge")

        columns = {name: padded(name, column) for name, column in frames.columns.items()}
        whole = replace(frames, counts=frames.counts + self._length, columns=columns)
        push = self._push(whole, padded(MEMORY, memory), int(whole.first[0]))
        self._waiting = {}
        if memory.shape[1] == self._previous:
            del push.items[MEMORY]
        return push

    def _frames(self, rollout: Rollout) -> tuple[Frames, Array]:
        """The new frames, and the memory before each."""
        frames, seen = new_frames(rollout, self._streams, self._frames_sent, self._depth, self._stacked)
        reached = successors_in(frames, seen)[rollout.valid]

        def by_frame(grid: Array) -> Array:
            column = np.zeros((frames.counts.sum(), *grid.shape[2:]), grid.dtype)
            column[reached] = grid[rollout.valid]
            return column

        memory = (
            np.zeros((frames.counts.sum(), 0)) if rollout.memory is None else by_frame(rollout.memory[1:])
        )
        steps = {
            self.ACTION: rollout.action,
            self.REWARD: rollout.reward,
            self.TERMINATED: rollout.terminated,
        }
        columns = {name: by_frame(grid) for name, grid in steps.items()} | {STARTS: ~by_frame(rollout.valid)}
        if self._previous:
            columns[PREVIOUS] = memory[:, -self._previous :]
        return replace(frames, columns=frames.columns | columns), memory

    def _push(self, frames: Frames, memory: Array, origin: int = 0) -> Push:
        self._frames_sent = frames.first + frames.counts
        envs = np.repeat(np.arange(len(self._streams)), frames.counts)
        numbers = np.arange(len(envs)) - (np.cumsum(frames.counts) - self._frames_sent)[envs]
        since = numbers - (origin + self._depth - 1)  # There the first whole observation ends.
        begun = take(
            {"env": envs, "frame": numbers, MEMORY: memory}, (since >= 0) & (since % self._period == 0)
        )
        return Push(self._complete(begun), frames)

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


def with_previous(rollout: Rollout, spaces: Spaces, algorithm: Algorithm) -> Rollout:
    """A recorded rollout with the part of a memory that needs no policy: the previous action and reward."""
    if not (isinstance(algorithm, MemorySettings) and algorithm.has_memory and algorithm.feed_previous):
        return rollout
    flat, choices = rollout.action.reshape(len(rollout.valid), -1), spaces.actions.choices
    memory = np.zeros((1 + len(flat), algorithm.previous_size(spaces)), np.float32)
    if choices:
        np.put_along_axis(memory[1:], flat[:, : choices.width].astype(np.int64) + choices.offsets, 1, axis=1)
        flat = flat[:, choices.width :]
    memory[1:, -1 - flat.shape[1] :] = np.concatenate([flat, rollout.reward], axis=1)
    return replace(rollout, memory=memory[:, None])


def require_whole_adder(adder: object, who: str) -> NStepAdder | SequenceAdder:
    if not isinstance(adder, NStepAdder | SequenceAdder):
        raise ConfigError(f"{who} needs an algorithm whose adder is an NStepAdder or a SequenceAdder.")
    return adder
