"""The acting loop: one batched forward pass and one step of every env, again and again."""

import numpy as np
import torch

from covey.actors.envs.batch import EnvBatch
from covey.actors.player import Player
from covey.actors.rollout import Rollout
from covey.common.state import Array, stack


@torch.inference_mode(False)  # An env may use torch with gradients, whatever mode the caller is in.
def collect(envs: EnvBatch, player: Player, epsilon: Array) -> Rollout:
    """One step for each row of `epsilon` [steps, envs], the chance of a random action."""
    continues = envs.lengths > 0
    inputs, choices, steps = [envs.inputs], [], []
    for noise in player.draw_noise(epsilon):
        choice, step = player.play(envs, noise)
        choices.append(choice)
        steps.append(step)
        inputs.append(envs.inputs)
    with torch.inference_mode():
        extras = {name: torch.stack([one.extras[name] for one in choices]) for name in choices[0].extras}
    return Rollout(
        inputs=stack(inputs),
        action=np.array([choice.action for choice in choices]),
        extras={name: column.numpy() for name, column in extras.items()},
        reward=np.array([step.reward for step in steps], np.float32),
        terminated=np.array([step.terminated for step in steps]),
        truncated=np.array([step.truncated for step in steps]),
        valid=np.array([step.valid for step in steps]),
        continues=continues,
        finals={(row, env): final for row, step in enumerate(steps) for env, final in step.finals.items()},
    )
