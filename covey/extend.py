"""The pieces for your own algorithms and observers, and those that are useful alone."""

from covey.actors.envs.agents.roster import STATE
from covey.actors.moments import Moments
from covey.actors.noise import NoiseSource
from covey.actors.policies.actor_critic import ActorCritic
from covey.actors.policies.networks import orthogonal
from covey.actors.policies.normalizer import Normalizer
from covey.actors.policies.policy import Architecture, Policy, Tensors, device_of, in_batches, to_tensors
from covey.actors.policies.q_policy import QPolicy, QuantileQPolicy
from covey.actors.rollout import MEMORY, Rollout
from covey.actors.spaces import Spaces
from covey.cluster.checkpoints.retention import Checkpoint
from covey.cluster.observers.events import Observer, RunInfo
from covey.common.metrics import Transition
from covey.common.settings import Count, Real
from covey.common.state import Columns, State, concatenate, take
from covey.learners.adders import NStepAdder, Segment, SegmentAdder
from covey.learners.algorithm import Adder, Algorithm, FitSettings, Fraction, Learned, Learner, Progress
from covey.learners.data.dataset import Dataset
from covey.learners.losses import Cut
from covey.learners.losses.ppo import clipped_surrogate
from covey.learners.losses.q_learning import quantile_loss
from covey.learners.memory import MemorySettings
from covey.learners.replay.spec import Frames, Push, ReplaySpec, Sample, Sequences, importance_weights
from covey.learners.replay.table import Table
from covey.learners.returns import discounted_sums, gae, n_step_returns, vtrace
from covey.learners.rollout_buffer import RolloutBuffer
from covey.learners.sequence_adder import SequenceAdder
from covey.learners.sources.dataset import Fitter, ReplayFitter
from covey.learners.sources.transitions import cut_sums
from covey.learners.update.target import TargetNetwork
from covey.learners.update.updater import Optimizer, Update, Updater

RecurrentActorCritic, RecurrentQPolicy = ActorCritic, QPolicy
"""A policy has memory if its architecture has."""

__all__ = [
    "MEMORY",
    "STATE",
    "ActorCritic",
    "Adder",
    "Algorithm",
    "Architecture",
    "Checkpoint",
    "Columns",
    "Count",
    "Cut",
    "Dataset",
    "FitSettings",
    "Fitter",
    "Fraction",
    "Frames",
    "Learned",
    "Learner",
    "MemorySettings",
    "Moments",
    "NStepAdder",
    "NoiseSource",
    "Normalizer",
    "Observer",
    "Optimizer",
    "Policy",
    "Progress",
    "Push",
    "QPolicy",
    "QuantileQPolicy",
    "Real",
    "RecurrentActorCritic",
    "RecurrentQPolicy",
    "ReplayFitter",
    "ReplaySpec",
    "Rollout",
    "RolloutBuffer",
    "RunInfo",
    "Sample",
    "Segment",
    "SegmentAdder",
    "SequenceAdder",
    "Sequences",
    "Spaces",
    "State",
    "Table",
    "TargetNetwork",
    "Tensors",
    "Transition",
    "Update",
    "Updater",
    "clipped_surrogate",
    "concatenate",
    "cut_sums",
    "device_of",
    "discounted_sums",
    "gae",
    "importance_weights",
    "in_batches",
    "n_step_returns",
    "orthogonal",
    "quantile_loss",
    "take",
    "to_tensors",
    "vtrace",
]
