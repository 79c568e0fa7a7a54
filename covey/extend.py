"""The pieces for your own algorithms and observers, and those that are useful alone."""

from covey.actors.policies.actor_critic import ActorCritic
from covey.actors.policies.policy import Architecture, Policy, to_tensors
from covey.actors.policies.q_policy import QPolicy
from covey.actors.rollout import Rollout
from covey.actors.spaces import Spaces
from covey.cluster.checkpoints.retention import Checkpoint
from covey.cluster.observers.events import Observer, RunInfo
from covey.common.metrics import Transition
from covey.learners.adders import NStepAdder, Segment, SegmentAdder
from covey.learners.algorithm import Adder, Algorithm, Learned, Learner, Progress
from covey.learners.losses import clipped_surrogate
from covey.learners.replay.spec import ReplaySpec, Sample, importance_weights
from covey.learners.replay.table import Table
from covey.learners.returns import gae, n_step_returns
from covey.learners.rollout_buffer import RolloutBuffer
from covey.learners.update.updater import Update, Updater

__all__ = [
    "ActorCritic",
    "Adder",
    "Algorithm",
    "Architecture",
    "Checkpoint",
    "Learned",
    "Learner",
    "NStepAdder",
    "Observer",
    "Policy",
    "Progress",
    "QPolicy",
    "ReplaySpec",
    "Rollout",
    "RolloutBuffer",
    "RunInfo",
    "Sample",
    "Segment",
    "SegmentAdder",
    "Spaces",
    "Table",
    "Transition",
    "Update",
    "Updater",
    "clipped_surrogate",
    "gae",
    "importance_weights",
    "n_step_returns",
    "to_tensors",
]
