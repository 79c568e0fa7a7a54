"""Exact, fast actor-learner reinforcement learning on Ray.

The names in `__all__` here, in `covey.extend` and in `covey.serve` are public. All else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.actors.envs.checking.check import Findings as Findings
    from covey.actors.evaluation import Evaluation as Evaluation
    from covey.api import evaluate as evaluate
    from covey.api import load_policy as load_policy
    from covey.api import resume as resume
    from covey.api import start as start
    from covey.api import status as status
    from covey.api import train as train
    from covey.api import verify as verify
    from covey.checking import check as check
    from covey.cluster.observers.events import Report as Report
    from covey.cluster.observers.events import Result as Result
    from covey.cluster.run import Run as Run
    from covey.cluster.studies.comparison import Comparison as Comparison
    from covey.cluster.studies.sweep import SweepResult as SweepResult
    from covey.cluster.verification import Verification as Verification
    from covey.common.errors import CheckpointError as CheckpointError
    from covey.common.errors import ConfigError as ConfigError
    from covey.common.errors import CoveyError as CoveyError
    from covey.common.errors import EnvError as EnvError
    from covey.common.errors import TrainingError as TrainingError
    from covey.common.interrupts import Interrupter as Interrupter
    from covey.common.metrics import Metric as Metric
    from covey.experiments import compare as compare
    from covey.experiments import sweep as sweep
    from covey.exporting import export as export
    from covey.exporting import to_rllib as to_rllib
    from covey.importing import import_model as import_model
    from covey.learners.dqn.settings import DQN as DQN
    from covey.learners.playing import PolicyPlayer as PolicyPlayer
    from covey.learners.ppo.settings import PPO as PPO
    from covey.learners.sac.settings import SAC as SAC
    from covey.learners.trained import TrainedPolicy as TrainedPolicy
    from covey.offline import fit as fit
    from covey.offline import record as record
    from covey.tournaments import Tournament as Tournament
    from covey.tournaments import tournament as tournament

# Every worker imports this package, so nothing is loaded until it is asked for.
_HOMES = {
    "common.errors": ("CheckpointError", "ConfigError", "CoveyError", "EnvError", "TrainingError"),
    "actors.envs.checking.check": ("Findings",),
    "checking": ("check",),
    "actors.evaluation": ("Evaluation",),
    "common.metrics": ("Metric",),
    "api": ("evaluate", "load_policy", "resume", "start", "status", "train", "verify"),
    "common.interrupts": ("Interrupter",),
    "cluster.observers.events": ("Report", "Result"),
    "cluster.run": ("Run",),
    "cluster.verification": ("Verification",),
    "cluster.studies.comparison": ("Comparison",),
    "cluster.studies.sweep": ("SweepResult",),
    "experiments": ("compare", "sweep"),
    "exporting": ("export", "to_rllib"),
    "importing": ("import_model",),
    "tournaments": ("Tournament", "tournament"),
    "offline": ("fit", "record"),
    "learners.dqn.settings": ("DQN",),
    "learners.ppo.settings": ("PPO",),
    "learners.playing": ("PolicyPlayer",),
    "learners.sac.settings": ("SAC",),
    "learners.trained": ("TrainedPolicy",),
}

if not TYPE_CHECKING:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> Any:
        if name in ("extend", "serve"):
            return importlib.import_module(f"covey.{name}")
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"covey.{module}"), name)
        raise AttributeError(f"module 'covey' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
