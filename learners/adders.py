"""Adders turn rollouts into training items. They alone deal with autoresets and episode boundaries."""

import math
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from covey.actors.rollout import MEMORY, PREVIOUS, STARTS, Rollout
from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError, EnvError
from covey.common.state import Array, Columns, State, concatenate, take
from covey.learners.replay.spec import BETWEEN, OPENS, Frames, Push, ReplaySpec
from covey.learners.returns import n_step_returns

_FLAGS = ("valid", "terminated", "truncated")
_VALUES = ("value", "next_value")
_ITEM_COLUMNS = ("stream", "frame", "next_frame", "action", "reward", "discount")
_EXTRA = "extra."


def item_bytes(spaces: Spaces, replay: ReplaySpec) -> int:
    """What an item takes in replay, without its frames and its priority."""
    between = replay.between and 2 + replay.between * (spaces.actions.nbytes + 4)
    return 32 + spaces.actions.nbytes + between + replay.extra_bytes


def _cut_short(valid: Array) -> Array:
    """Rows whose successor is no transition, as when the env raised."""
    return np.concatenate([~valid[1:], np.zeros_like(valid[:1])])


@dataclass(frozen=True)
class Segment:
    """A rollout for an on-policy learner, all arrays [steps, envs, ...].

    After a valid row comes its successor, unless it is `terminated` or `truncated`. Truncated covers
    every case that has to bootstrap: a time limit, a crash, and the end of the rollout.
    """

    inputs: Columns
    action: Array
    extras: Columns
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array
    bootstrap: Columns
    """The successors of the truncated rows, in the order of `array[truncated]`."""
    memory: Array | None = None
    """If the policy has one: [sequences, envs, size], before the first row of each sequence. `inputs` then
    have what sequences need, and `bootstrap` has the memory of its rows."""

    @classmethod
    def join(cls, segments: Sequence["Segment"]) -> "Segment":
        """Several actors' segments as one, side by side."""
        if len(segments) == 1:
            return segments[0]
        grids = ("action", "reward", "terminated", "truncated", "valid")
        steps = np.concatenate([np.nonzero(segment.truncated)[0] for segment in segments])
        memories = [segment.memory for segment in segments if segment.memory is not None]
        return cls(
            memory=np.concatenate(memories, axis=1) if memories else None,
            inputs=concatenate([segment.inputs for segment in segments], axis=1),
            extras=concatenate([segment.extras for segment in segments], axis=1),
            bootstrap=take(
                concatenate([segment.bootstrap for segment in segments]), np.argsort(steps, kind="stable")
            ),
            **concatenate([{name: getattr(segment, name) for name in grids} for segment in segments], axis=1),
        )


class SegmentAdder:
    """For a policy with memory, it cuts a rollout into equal sequences of at most `sequence_length` steps.

    `previous` is how many of the memory's last columns every row needs.
    """

    def __init__(self, sequence_length: int = sys.maxsize, previous: int = 0) -> None:
        self._length, self._previous = sequence_length, previous

    def add(self, rollout: Rollout) -> Segment:
        truncated = rollout.truncated | _cut_short(rollout.valid)
        truncated[-1] = True
        truncated &= rollout.valid & ~rollout.terminated
        segment = Segment(
            inputs=take(rollout.inputs, slice(-1)),
            action=rollout.action,
            extras=rollout.extras,
            reward=rollout.reward,
            terminated=rollout.terminated,
            truncated=truncated,
            valid=rollout.valid,
            bootstrap=rollout.next_inputs(*np.nonzero(truncated)),
        )
        if rollout.memory is None:
            return segment
        starts, steps = rollout.starts, len(truncated)
        length = math.ceil(steps / math.ceil(steps / self._length))
        inputs = segment.inputs | {STARTS: starts}
        if self._previous:
            inputs[PREVIOUS] = rollout.memory[np.arange(steps), :, -self._previous :]
            inputs[PREVIOUS][np.nonzero(starts)] = 0
        bootstrap = segment.bootstrap | {MEMORY: rollout.memory[1:][np.nonzero(truncated)]}
        memory = rollout.memory[np.arange(0, steps, length)]  # A copy, of an array or a tensor alike.
        return replace(segment, inputs=inputs, bootstrap=bootstrap, memory=memory)

    def get_state(self) -> State:
        return {}

    def set_state(self, state: State) -> None:
        """It keeps nothing from one rollout to the next."""


class NStepAdder:
    """N-step transitions that refer to their observations by number, so that each frame is sent once.

    Each env's frames are numbered as they come: `depth` frames when an episode starts, then one a step.
    The columns named in `stacked` are stacks of `depth` frames. The last n-1 rows of a rollout wait
    for the next one.

    An item has the `action` of its first step, the n-step `reward`, the `discount` for the value of its
    next observation, and those of the first step's extras that `extras` names. If a rollout's extras have
    both `value` and `next_value`, the items come with their TD errors as priorities. With `between`, they
    also keep their later steps, so that a learner can shorten their sums with `cut_sums`. With
    `marks_starts`, the frames say where episodes begin, which hindsight needs.
    """

    def __init__(
        self,
        streams: Array,
        n: int,
        gamma: float,
        depth: int = 1,
        stacked: Collection[str] = (),
        extras: Collection[str] = (),
        between: bool = False,
        marks_starts: bool = False,
    ) -> None:
        if isinstance(extras, str) or not set(extras).isdisjoint(_ITEM_COLUMNS):
            raise ConfigError(
                f"extras must be a list of names other than {', '.join(_ITEM_COLUMNS)}, not {extras!r}."
            )
        self._streams, self._n, self._gamma, self._depth = streams, n, gamma, depth
        self._stacked, self._extras = stacked if depth > 1 else (), sorted(extras)
        self._keeps_between, self._marks_starts = between and n > 1, marks_starts
        self._frames_sent = np.zeros(len(streams), np.int64)
        kinds: dict[str, type] = {"action": np.int64, "reward": np.float32, "frame": np.int64}
        kinds |= dict.fromkeys(_FLAGS, np.bool_)
        self._waiting: Columns = {name: np.zeros((n - 1, len(streams)), kind) for name, kind in kinds.items()}

    def add(self, rollout: Rollout) -> Push:
        frames, frame_numbers = self._frames(rollout)
        fresh = self._rows(rollout, frame_numbers)
        if all(name in rollout.extras for name in _VALUES):
            fresh |= {name: rollout.extras[name] for name in _VALUES}
        rows = {name: np.concatenate([self._waiting_for(name, new), new]) for name, new in fresh.items()}
        if self._n > 1:
            rows["truncated"][self._n - 2] |= ~rollout.continues
        self._waiting = take(rows, slice(len(rollout.valid), None))
        return self._push(rows, len(rollout.valid), frames)

    def add_whole(self, rollout: Rollout) -> Push:
        """For a rollout that no other follows: nothing waits, and its last sums are shorter."""
        frames, frame_numbers = self._frames(replace(rollout, continues=np.zeros_like(rollout.continues)))
        return self._push(self._rows(rollout, frame_numbers), len(rollout.valid), frames)

    def _rows(self, rollout: Rollout, frame_numbers: Array) -> Columns:
        if missing := [name for name in self._extras if name not in rollout.extras]:
            raise ConfigError(
                f"The NStepAdder is to store the extra '{missing[0]}', but the policy or the recording gives "
                f"only {sorted(rollout.extras)}."
            )
        rows = {name: getattr(rollout, name) for name in ("action", "reward", *_FLAGS)}
        return (
            rows | {"frame": frame_numbers} | {_EXTRA + name: rollout.extras[name] for name in self._extras}
        )

    def _waiting_for(self, name: str, new: Array) -> Array:
        """The rows before `new`. Before the first rollout they are not valid, and have no shape yet."""
        held = self._waiting.get(name)
        if held is not None and held.shape[1:] == new.shape[1:]:
            return held
        return np.zeros((self._n - 1, *new.shape[1:]), new.dtype)

    def _push(self, rows: Columns, ready: int, frames: Frames) -> Push:
        truncated = rows["truncated"] | _cut_short(rows["valid"])
        sums = n_step_returns(rows["reward"], rows["terminated"], truncated, self._gamma, self._n)
        where = np.nonzero(rows["valid"][:ready])
        items = {
            "stream": self._streams[where[1]],
            "frame": rows["frame"][where],
            "next_frame": (rows["frame"] + sums.lengths)[where],
            "action": rows["action"][where],
            "reward": sums.returns[where].astype(np.float32),
            "discount": sums.discounts[where].astype(np.float32),
            **{name: rows[_EXTRA + name][where] for name in self._extras},
        }
        if self._keeps_between:
            items |= self._between(rows, where, sums.lengths[where])
        if "next_value" not in rows:
            return Push(items, frames)
        next_value = rows["next_value"][where[0] + sums.lengths[where] - 1, where[1]]
        return Push(
            items, frames, np.abs(items["reward"] + items["discount"] * next_value - rows["value"][where])
        )

    def _between(self, rows: Columns, where: tuple[Array, ...], lengths: Array) -> Columns:
        """Past an item's own steps, the columns hold filler."""
        ahead = np.arange(self._n)
        steps, envs = where[0][:, None] + np.minimum(ahead, lengths[:, None] - 1), where[1][:, None]
        so_far = np.cumsum(rows["reward"][steps[:, :-1], envs] * self._gamma ** ahead[:-1], axis=1)
        columns = (
            (lengths - 1).astype(np.int16),
            rows["action"][steps[:, 1:], envs],
            so_far.astype(np.float32),
        )
        return dict(zip(BETWEEN, columns, strict=True))

    def _frames(self, rollout: Rollout) -> tuple[Frames, Array]:
        frames, numbers = new_frames(rollout, self._streams, self._frames_sent, self._depth, self._stacked)
        self._frames_sent = frames.first + frames.counts
        if self._marks_starts:
            frames.columns[OPENS] = np.ones(frames.counts.sum(), np.bool_)
            frames.columns[OPENS][successors_in(frames, numbers)[rollout.valid]] = False
        return frames, numbers

    def get_state(self) -> State:
        return {"frames_sent": self._frames_sent, "waiting": self._waiting}

    def set_state(self, state: State) -> None:
        self._frames_sent = np.array(state["frames_sent"])
        self._waiting = {
            name: np.array(state["waiting"][name]) for name in (*self._waiting, *state["waiting"])
        }


def new_frames(
    rollout: Rollout, streams: Array, first: Array, depth: int, stacked: Collection[str]
) -> tuple[Frames, Array]:
    """The new frames, env after env, and for each row the number of its observation's newest frame.

    `first` has the number of each env's next frame.
    """
    valid = rollout.valid
    continues = rollout.continues & (first > 0)  # A new adder may join in mid-episode.
    starts = valid & ~np.concatenate([continues[None], (valid & ~rollout.ended)[:-1]])
    sent_after = np.cumsum(valid + depth * starts, axis=0)
    counts = sent_after[-1]
    # Where each row's successor lands in the arrays that are sent.
    position = np.cumsum(counts) - counts + sent_after - 1
    columns = {}
    for name, successors in rollout.next_inputs(*np.nonzero(valid)).items():
        seen = rollout.inputs[name][:-1]
        if name in stacked:
            _require_shifted(name, seen[valid], successors, depth)
            successors, openings = successors[:, -1], seen[starts]
        else:
            openings = seen[starts][:, None]
        columns[name] = np.empty((counts.sum(), *successors.shape[1:]), successors.dtype)
        columns[name][position[valid]] = successors
        columns[name][position[starts][:, None] + np.arange(-depth, 0)] = openings
    return Frames(streams, first, counts, columns), first + sent_after - 2


def successors_in(frames: Frames, numbers: Array) -> Array:
    """Where each row's successor lies in the columns of what `new_frames` gave."""
    places: Array = numbers + 1 + np.cumsum(frames.counts) - frames.counts - frames.first
    return places


def _require_shifted(name: str, stacks: Array, successors: Array, depth: int) -> None:
    if not np.array_equal(stacks[:, 1:], successors[:, :-1]):
        raise EnvError(
            f"frame_stack={depth} declares that {name} is a stack of frames, newest last, but a step did "
            "not shift it by one frame. Pass frame_stack=1 to store whole observations, or stack frames with "
            "gymnasium.wrappers.FrameStackObservation."
        )
