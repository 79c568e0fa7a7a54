"""The acting loop: one batched forward pass and one step of every env, again and again."""

from typing import Protocol

import numpy as np
import torch

from covey.actors.envs.batch import EnvBatch
from covey.actors.envs.step import Step
from covey.actors.player import Choice, Player
from covey.actors.rollout import Rollout
from covey.actors.some_rows import SomeRows
from covey.common.state import Array, Columns


class Timer(Protocol):
    """Is started before each step of the envs, and stopped after it."""

    def start(self) -> None: ...

    def stop(self) -> None: ...


@torch.inference_mode(False)  # An env may use torch with gradients, whatever mode the caller is in.
def collect(envs: EnvBatch, player: Player | SomeRows, epsilon: Array, timer: Timer | None = None) -> Rollout:
    """One step for each row of `epsilon` [steps, envs], the chance of a random action."""
    continues, noise = envs.lengths > 0, iter(player.draw_noise(epsilon))
    choices: list[Choice] = []

    def choose(inputs: Columns) -> Array:
        choices.append(choice := player.act(inputs, next(noise)))
        if timer:
            timer.start()
        return choice.action

    def after_step(step: Step) -> bool:
        if timer:
            timer.stop()
        if player.has_memory:
            memories.append(player.observe(step))
        return False

    player.reset(~continues)  # An env that could not be restored has begun again.
    memories: list[Array | None] = [player.memory_of(envs.count)] if player.has_memory else []
    steps = envs.run(len(epsilon), choose, after_step if player.has_memory or timer else None)
    return Rollout(
        inputs=steps.inputs,
        action=np.array([choice.action for choice in choices]),
        extras=player.extras(choices),
        reward=steps.reward.astype(np.float32),
        terminated=steps.terminated,
        truncated=steps.truncated,
        valid=steps.valid,
        continues=continues,
        finals={
            (row, env): final for row, step in enumerate(steps.rows) for env, final in step.finals.items()
        },
        memory=np.array(memories) if memories else None,
    )
