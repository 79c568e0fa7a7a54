"""Exact, fast actor-learner reinforcement learning on Ray.

The names in `__all__` here, in `covey.extend` and in `covey.serve` are public. All else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.actors.evaluation import Evaluation
    from covey.api import evaluate, load_policy, resume, start, status, train, verify
    from covey.cluster.observers.events import Report, Result
    from covey.cluster.run import Run
    from covey.cluster.studies.comparison import Comparison
    from covey.cluster.studies.sweep import SweepResult
    from covey.cluster.verification import Verification
    from covey.common.errors import CheckpointError, ConfigError, CoveyError, EnvError, TrainingError
    from covey.common.interrupts import Interrupter
    from covey.common.metrics import Metric
    from covey.experiments import compare, sweep
    from covey.exporting import export, to_rllib
    from covey.learners.dqn.settings import DQN
    from covey.learners.playing import PolicyPlayer
    from covey.learners.ppo.settings import PPO
    from covey.learners.sac.settings import SAC
    from covey.learners.trained import TrainedPolicy
    from covey.offline import fit, record

__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "CheckpointError",
    "Comparison",
    "ConfigError",
    "CoveyError",
    "EnvError",
    "Evaluation",
    "Interrupter",
    "Metric",
    "PolicyPlayer",
    "Report",
    "Result",
    "Run",
    "SweepResult",
    "TrainedPolicy",
    "TrainingError",
    "Verification",
    "compare",
    "evaluate",
    "export",
    "fit",
    "load_policy",
    "record",
    "resume",
    "start",
    "status",
    "sweep",
    "to_rllib",
    "train",
    "verify",
]

# Every worker imports this package, so nothing is loaded until it is asked for.
_HOMES = {
    "common.errors": ("CheckpointError", "ConfigError", "CoveyError", "EnvError", "TrainingError"),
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
    "offline": ("fit", "record"),
    "learners.dqn.settings": ("DQN",),
    "learners.ppo.settings": ("PPO",),
    "learners.playing": ("PolicyPlayer",),
    "learners.sac.settings": ("SAC",),
    "learners.trained": ("TrainedPolicy",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("extend", "serve"):
            return importlib.import_module(f"covey.{name}")
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"covey.{module}"), name)
        raise AttributeError(f"module 'covey' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
