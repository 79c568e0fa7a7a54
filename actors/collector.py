"""The acting loop: one batched forward pass and one step of every env, again and again."""

import numpy as np
import torch

from covey.actors.envs.batch import EnvBatch
from covey.actors.noise import NoiseSource
from covey.actors.policies.policy import Policy, to_tensors
from covey.actors.rollout import Rollout
from covey.common.state import Array, stack


@torch.inference_mode()
def collect(envs: EnvBatch, policy: Policy, noise: NoiseSource, epsilon: Array) -> Rollout:
    """Take as many steps as `epsilon`, which is [steps, envs], has rows."""
    normal = torch.tensor(noise.draw((*epsilon.shape, policy.noise_size)))
    perturbations = policy.explore(normal, torch.tensor(epsilon, dtype=torch.float32))
    continues = envs.lengths > 0
    inputs, actions, extras, steps = [envs.inputs], [], [], []
    for perturbation in perturbations:
        action, extra = policy(to_tensors(envs.inputs), perturbation)
        actions.append(action.numpy())
        extras.append(extra)
        with torch.inference_mode(False):  # An env may use torch, with gradients.
            steps.append(envs.step(actions[-1]))
        inputs.append(envs.inputs)
    return Rollout(
        inputs=stack(inputs),
        action=np.array(actions),
        extras={name: torch.stack([extra[name] for extra in extras]).numpy() for name in extras[0]},
        reward=np.array([step.reward for step in steps], np.float32),
        terminated=np.array([step.terminated for step in steps]),
        truncated=np.array([step.truncated for step in steps]),
        valid=np.array([step.valid for step in steps]),
        continues=continues,
        finals={(row, env): final for row, step in enumerate(steps) for env, final in step.finals.items()},
    )
