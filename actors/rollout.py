"""A round of one actor's experience."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from covey.common.state import Array, Columns, concatenate

MEMORY, STARTS, PREVIOUS = "memory", "sequence.starts", "sequence.previous"
"""What a policy with memory finds among its inputs. For one step, that is `MEMORY` [rows, size].

For sequences, the rows are [steps * sequences], step after step, and `MEMORY` [sequences, size] is that
before the first step. `STARTS` marks the rows that begin an episode, and `PREVIOUS` has each row's previous
action and reward if the policy takes them.
"""
GOALS = ACHIEVED, DESIRED = "observation.achieved_goal", "observation.desired_goal"
"""The inputs of a goal env that hindsight works on."""


@dataclass(frozen=True)
class Rollout:
    """Arrays are [steps, envs, ...]. A row that is not `valid` is no transition, and ends its episode."""

    inputs: Columns
    """What the policy saw, with one more row: what it will see next."""
    action: Array
    """As the policy gave it: counted from 0, or not yet clipped and rescaled."""
    extras: Columns
    """What else the policy gave with the action, such as `log_prob`."""
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array
    continues: Array
    """[envs]: whether the first row goes on with the episode of the previous rollout's last."""
    finals: dict[tuple[int, int], Columns]
    """By (step, env), an episode's last inputs, where the next row of `inputs` is already a new episode's."""
    memory: Array | None = None
    """If the policy has one: [1 + steps, envs, size], before the first step and after each. After an
    episode's last step it has not yet been reset, so it goes with the true successor."""

    @classmethod
    def join(cls, slices: Sequence["Rollout"]) -> "Rollout":
        """Those of neighbouring envs as one."""
        grids = ("action", "reward", "terminated", "truncated", "valid")
        firsts = np.cumsum([0, *(len(one.continues) for one in slices)]).tolist()
        memories = [one.memory for one in slices if one.memory is not None]
        return cls(
            inputs=concatenate([one.inputs for one in slices], axis=1),
            extras=concatenate([one.extras for one in slices], axis=1),
            continues=np.concatenate([one.continues for one in slices]),
            finals={
                (step, first + env): final
                for first, one in zip(firsts, slices, strict=False)
                for (step, env), final in one.finals.items()
            },
            memory=np.concatenate(memories, axis=1) if memories else None,
            **concatenate([{name: getattr(one, name) for name in grids} for one in slices], axis=1),
        )

    @property
    def starts(self) -> Array:
        """The rows before which the memory is reset."""
        return ~np.concatenate([self.continues[None], (self.valid & ~self.ended)[:-1]])

    @property
    def ended(self) -> Array:
        ended: Array = self.terminated | self.truncated
        return ended

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.valid))

    def with_clipped_rewards(self) -> "Rollout":
        return replace(self, reward=self.reward.clip(-1, 1))

    def on_host(self) -> "Rollout":
        """With NumPy's arrays, if it was collected on a device."""
        return self

    def digested(self) -> list[Array]:
        """The arrays by which two rollouts are compared."""
        finals = (column for place in sorted(self.finals) for column in self.finals[place].values())
        flags = (self.terminated, self.truncated, self.valid)
        return [*self.inputs.values(), *finals, self.action, self.reward, *flags]

    def next_inputs(self, steps: Array, envs: Array) -> Columns:
        """The true successors of the given rows, also where an episode ended."""
        successors = {name: column[steps + 1, envs] for name, column in self.inputs.items()}
        if self.finals:
            for position in np.flatnonzero(self.ended[steps, envs]):
                for name, final in self.finals.get((steps[position], envs[position]), {}).items():
                    successors[name][position] = final[0]
        return successors
