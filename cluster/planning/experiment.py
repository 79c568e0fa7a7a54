"""A checked description of a run or a fit, and the files that follow from it."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from covey.actors.envs.arguments import store_arguments
from covey.actors.envs.batch import EnvRecipe
from covey.actors.spaces import Spaces
from covey.cluster.planning.merging import run_values
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.planning.sources import Sources
from covey.cluster.rundir.storage import lasting_name
from covey.common.metrics import Metric
from covey.common.settings import plain
from covey.common.state import Columns
from covey.learners.algorithm import Algorithm
from covey.learners.policy_file import FORMAT, Description, PolicyFile
from covey.learners.registry import algorithm_name, stored_settings


class Plan(Protocol):
    """What training and fitting have in common."""

    @property
    def algorithm(self) -> Algorithm: ...

    @property
    def run(self) -> RunConfig: ...

    @property
    def spaces(self) -> Spaces: ...

    def stored(self) -> dict[str, Any]:
        """The resolved settings as plain values: the content of `config.toml`."""


@dataclass(frozen=True)
class Experiment:
    """The plan of a training run: everything that a worker is built from."""

    algorithm: Algorithm
    run: RunConfig
    recipe: EnvRecipe
    metrics: tuple[Metric, ...] = ()
    sources: Sources = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    """About the env, for when the log is open."""

    @property
    def spaces(self) -> Spaces:
        return self.recipe.spaces

    def stored(self) -> dict[str, Any]:
        names = {"algorithm": algorithm_name(type(self.algorithm)), "env": self.recipe.source.reference}
        return names | stored_run_settings(self.run, self.algorithm) | stored_settings(self.algorithm)


def stored_run_settings(run: RunConfig, algorithm: Algorithm) -> dict[str, Any]:
    values = run_values(run.values(), type(algorithm)) | {"env_args": store_arguments(run.env_args)}
    values.pop("dir", None)  # A run can be moved, and a URI can hold a password.
    values |= {name: lasting_name(str(values[name])) for name in ("init_from", "prefill") if name in values}
    return plain(values)


def policy_file(plan: Plan, weights: Columns, steps: int) -> PolicyFile:
    stored = plan.stored()
    description = Description(
        format=FORMAT,
        settings=stored_settings(plan.algorithm),
        spaces=plan.spaces.to_json(),
        steps=steps,
        **{key: stored[key] for key in ("algorithm", "env", "env_args", "action_mask")},
    )
    return PolicyFile(description, weights)
