"""A checked description of a run or a fit, and the files that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from covey.actors.envs.adapters.masks import INFO
from covey.actors.envs.arguments import store_arguments
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.registry import register_again
from covey.actors.envs.source import EnvSource
from covey.actors.spaces import Spaces
from covey.cluster.planning.data_setting import Demos, stored_data
from covey.cluster.planning.envs.opponents import Leagues, stored_opponent
from covey.cluster.planning.envs.seating import against_opponent
from covey.cluster.planning.merging import run_values
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.planning.sources import Sources
from covey.cluster.rundir.storage import lasting_name
from covey.common.locations import without_password
from covey.common.metrics import Metric
from covey.common.settings import plain
from covey.common.state import Columns
from covey.learners.algorithm import Algorithm
from covey.learners.policy_file import FORMAT, Description, PolicyFile
from covey.learners.registry import name_of, stored_settings
from covey.learners.team.settings import Team

if TYPE_CHECKING:
    from covey.cluster.planning.fitting import FitPlan

Plan: TypeAlias = "Experiment | FitPlan"


@dataclass(frozen=True)
class Experiment:
    """The plan of a training run: everything that a worker is built from."""

    algorithm: Algorithm
    run: RunConfig
    """Its env arguments and wrappers are in their stored form. The recipe has those that the envs get."""
    recipe: EnvRecipe
    metrics: tuple[Metric, ...] = ()
    sources: Sources = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """These and the warnings wait until the log is open."""
    opponent: Leagues | None = None
    eval_opponent: Leagues | None = None
    """What the settings of these names name."""
    cannot_split: str | None = None
    """Why an actor's envs cannot be split over processes, if that is plain before they run."""
    eval_args: dict[str, Any] = field(default_factory=dict)
    """`eval_env_args`, as the envs get them."""
    demos: Demos | None = None

    @property
    def envs_in_actor(self) -> int:
        """Copies of the env, each of which may have several learning agents."""
        return self.run.envs_per_actor // self.recipe.team_size

    @property
    def agents(self) -> Sequence[str]:
        return self.recipe.roster.names if self.recipe.roster else ()

    @property
    def spaces(self) -> Spaces:
        return self.recipe.spaces

    @property
    def relabelled(self) -> float:
        """The share of the replay's draws that get a goal in hindsight."""
        return replay.relabelled if (replay := self.algorithm.replay()) else 0.0

    @property
    def demo_rows(self) -> int:
        """How many of a minibatch's items come from the demos."""
        replay = self.algorithm.replay()
        return max(1, round(self.run.demo_share * replay.batch_size)) if replay and self.run.demos else 0

    @property
    def spare_env_index(self) -> int:
        """The first `env_index` after those of the actors, the evaluations and the shards."""
        run = self.run
        return run.total_envs + run.eval_envs + ((run.shards or 0) if self.relabelled else 0)

    @property
    def evaluation_recipe(self) -> EnvRecipe:
        source = self.recipe.source.with_args(self.eval_args)
        source = replace(source, evaluation=True, first_env_index=self.run.total_envs)
        roster = self.recipe.roster
        if roster and self.run.eval_opponent:
            roster = against_opponent(roster)
        return replace(self.recipe, source=source, roster=roster)

    def stored(self) -> dict[str, Any]:
        """The resolved settings as plain values: the content of `config.toml`."""
        names = {"algorithm": name_of(self.algorithm), "env": self.recipe.source.reference}
        return names | stored_run_settings(self.run, self.algorithm) | stored_settings(self.algorithm)


def source_of(env: Any, run: RunConfig) -> EnvSource:
    mask_from = run.action_mask_from if run.action_mask else INFO
    register_again(env, run.env_entry_point, f"the env {env}")
    return EnvSource.find(env, run.env_args, run.wrappers, mask_from, run.autoreset, run.single_instance)


def stored_run_settings(run: RunConfig, algorithm: Algorithm) -> dict[str, Any]:
    values = run_values(run.values(), type(algorithm))
    values.pop("dir", None)  # A run can be moved, and a URI can hold a password.
    if "init_from" in values:
        values["init_from"] = lasting_name(values["init_from"])
    values |= {name: path for name, path in _stored_opponents(run).items() if name in values}
    values |= {name: stored_data(getattr(run, name)) for name in ("prefill", "demos") if getattr(run, name)}
    if "address" in values:
        values["address"] = without_password(values["address"])
    return plain(values)


def _stored_opponents(run: RunConfig) -> dict[str, Any]:
    named = {"opponent": run.opponent, "eval_opponent": run.eval_opponent}
    return {name: stored_opponent(choice) for name, choice in named.items() if choice is not None}


def with_stored_env(run: RunConfig, source: EnvSource) -> RunConfig:
    """Done once, since an argument's digest can take long."""
    return run.replace(
        env_args=store_arguments(run.env_args),
        eval_env_args=store_arguments(run.eval_env_args),
        wrappers=[wrapper.reference for wrapper in source.wrappers],
    )


def policy_file(plan: Plan, weights: Columns, steps: int, stochastic: bool = False) -> PolicyFile:
    """`stochastic` is whether evaluation has found it to be better when it samples."""
    run = plan.run
    stochastic = stochastic if run.eval_stochastic is None else run.eval_stochastic
    # It keeps the run's settings that it has fields for, so that `covey eval` plays as the run did.
    fields = plain(dict(run)) | _stored_opponents(run)
    fields |= {name: value for name, value in plan.stored().items() if name in ("algorithm", "env")}
    fields |= {
        "format": FORMAT,
        "settings": stored_settings(plan.algorithm),
        "spaces": plan.spaces.to_json(),
        "steps": steps,
        "stochastic": stochastic,
        "eval_stochastic": stochastic,
        "agents": list(plan.agents),
        "spare_env_index": plan.spare_env_index,
        "policies": {
            one.name: {"masked": one.masked, "action_mask_from": one.mask_from}
            for one in (plan.algorithm.members if isinstance(plan.algorithm, Team) else ())
        },
    }
    return PolicyFile(Description.model_validate(fields), weights)
