"""From a sweep's settings to its trials, each checked as a run would be, before anything starts."""

import collections
import hashlib
import re
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from covey.cluster.hosting.connect import has_cluster, preflight, require_picklable
from covey.cluster.hosting.joining import require_address
from covey.cluster.hosting.resources import Demand, demands
from covey.cluster.observers.trackers.tracker import require_trackers
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.planning.training import initial_weights, plan
from covey.cluster.studies.differences import flattened, identity, show, unflattened
from covey.cluster.studies.space import MAX_RUNS, Space, SweepConfig, combinations, read_space
from covey.common.errors import ConfigError
from covey.common.metrics import Metric
from covey.common.settings import bare
from covey.learners.registry import BUILT_IN, find_algorithm

OF_THE_SWEEP = ("dir", "address", "wait_for_resources", "progress")
"""Run settings that apply to the sweep as a whole, and not to its trials."""

_LONGEST_NAME = 180


@dataclass(frozen=True)
class Trial:
    name: str
    """The name of its folder."""
    combination: str
    """The varied values, which all of its seeds share."""
    settings: dict[str, Any]
    """As `covey.train` takes them."""
    run: RunConfig


@dataclass(frozen=True)
class SweepPlan:
    config: SweepConfig
    host: RunConfig
    """Only the settings in `OF_THE_SWEEP` count."""
    trials: list[Trial]
    """All of the first seed, then all of the next."""
    shared: dict[str, Any]
    """The run settings that were given for all trials, in their stored form."""
    vary: dict[str, Any]
    """The values or range of each varied setting, in their stored form."""
    metrics: tuple[Metric, ...]
    warnings: list[str]

    def waiting(self, finished: Collection[str], stopped_early: Collection[str]) -> list[Trial]:
        """The unfinished trials, less every seed of a combination that was stopped early."""
        poor = {trial.combination for trial in self.trials if trial.name in stopped_early}
        return [
            trial for trial in self.trials if trial.name not in finished and trial.combination not in poor
        ]


def plan_sweep(given: Mapping[str, Any], metrics: Sequence[Metric] = (), is_sent: bool = False) -> SweepPlan:
    """`is_sent` says that the sweep will run on other machines than this one."""
    config = SweepConfig(
        **{name: given[name] for name in SweepConfig.model_fields if given.get(name) is not None}
    )
    host = RunConfig(**{name: given[name] for name in (*OF_THE_SWEEP, "seed") if given.get(name) is not None})
    if host.address:
        require_address(host.address)
    own = {*SweepConfig.model_fields, *OF_THE_SWEEP}
    shared = {name: value for name, value in given.items() if name not in own}
    space = read_space(config, _takes_whole_numbers(shared.get("algorithm")))
    _require_consistent(config, space)
    if not config.trials and "seed" in shared:  # In a search, it seeds the draws.
        if host.seed not in (config.seeds or [host.seed]):
            raise ConfigError("seed has no effect with seeds. Leave it out.")
        config = config.replace(seeds=config.seeds or [host.seed])
        del shared["seed"]
    seeds, cells = config.seeds or (host.seed,), combinations(space, config.trials, host.seed)
    if len(cells) * len(seeds) > MAX_RUNS:
        raise ConfigError(f"The sweep has {len(cells) * len(seeds):,} runs; the limit is {MAX_RUNS:,}.")

    is_sent = is_sent or has_cluster(host)

    def checked(cell: Mapping[str, Any]) -> tuple[dict[str, Any], Experiment]:
        try:
            settings = unflattened(cell, over=shared)
            return settings, _checked(settings, config, metrics, is_sent)
        except ConfigError as error:
            values = ", ".join(f"{name} = {show(value)}" for name, value in cell.items())
            raise ConfigError(f"With {values}: {error}" if cell else str(error)) from None

    planned = [checked(cell) for cell in cells]
    stored = [flattened(experiment.stored()) for _, experiment in planned]
    names = [[f"{name}={_in_name(values.get(name))}" for name in space] for values in stored]
    if twice := [name for name, count in collections.Counter(map(tuple, names)).items() if count > 1]:
        raise ConfigError(f"Two combinations come to the same: {', '.join(twice[0])}. Remove a value.")
    trials = [
        Trial(
            name=",".join([*_shortened(name), f"seed={seed}"]),
            combination=",".join(name),
            settings=settings | {"seed": seed, "inline": experiment.run.inline, "progress": False},
            run=experiment.run,
        )
        for seed in seeds
        for name, (settings, experiment) in zip(names, planned, strict=True)
    ]

    def stored_value(name: str, value: Any) -> Any:
        """A listed value in its stored form, even if a search has not drawn it."""
        using = [values for cell, values in zip(cells, stored, strict=True) if cell[name] is value]
        return (using or [flattened(checked(cells[0] | {name: value})[1].stored())])[0].get(name)

    vary = {
        name: [stored_value(name, value) for value in values] if isinstance(values, list) else written
        for (name, values), written in zip(space.items(), flattened(config.vary).values(), strict=True)
    }
    common = {
        name: value
        for name, value in stored[0].items()
        if name.partition(".")[0] in shared
        and name not in space
        and all(identity(other.get(name)) == identity(value) for other in stored)
    }
    warnings = dict.fromkeys(warning for _, experiment in planned for warning in experiment.warnings)
    return SweepPlan(config, host, trials, unflattened(common), vary, tuple(metrics), list(warnings))


def trial_demands(run: RunConfig, gpu_share: float) -> list[Demand]:
    """`gpu_share` is what an inline trial gets of a GPU, or 0 if the cluster has none."""
    if not run.inline:
        return demands(run, cluster_has_gpu=gpu_share > 0)
    gpus = {"cpu": 0, "auto": gpu_share, "cuda": gpu_share or 1}[run.device]
    cpus = max(run.actor_threads, run.learner_threads or 1)
    return [Demand("trial", 1, {"CPU": cpus} | ({"GPU": gpus} if gpus else {}))]


def declarations(algorithm: Any) -> dict[str, Any]:
    """The type of each setting. Without an algorithm, as when that is varied, those of all built-in ones."""
    kinds = BUILT_IN.values() if algorithm is None else [find_algorithm(algorithm)]
    return {
        name: bare(field.annotation)
        for kind in (RunConfig, *kinds)
        for name, field in kind.model_fields.items()
    }


def _takes_whole_numbers(algorithm: Any) -> dict[str, bool]:
    types = {name: {kind, *typing.get_args(kind)} for name, kind in declarations(algorithm).items()}
    return {name: int in kinds and float not in kinds for name, kinds in types.items()}


def _require_consistent(config: SweepConfig, space: Space) -> None:
    if not space and not config.seeds:
        raise ConfigError("Give seeds or vary, as in --seeds 1 2 3 --vary learning-rate=1e-3,3e-4.")
    if len(set(config.seeds)) < len(config.seeds):
        raise ConfigError("seeds names a seed twice. Remove one.")
    for name in space.keys() & {*OF_THE_SWEEP, *SweepConfig.model_fields}:
        raise ConfigError(f"{name} holds for the whole sweep, and cannot be varied.")


def _checked(
    settings: Mapping[str, Any], config: SweepConfig, metrics: Sequence[Metric], is_sent: bool
) -> Experiment:
    experiment = plan(settings, metrics=metrics)
    if (source := experiment.recipe.source).instance:
        source.close()
        raise ConfigError(
            f"{source.name} exists only once, and a sweep would make one for each run. Start the runs one "
            "after another with `covey train`, or if it can be copied, pass --no-single-instance."
        )
    initial_weights(experiment)
    run = experiment.run
    # One process gives the same weights for less memory, unless a setting calls for workers.
    inline = run.model_copy(update={"inline": True})
    calls_for_workers = {"inline", *(inline.unused().keys() - run.unused().keys())} & settings.keys()
    if not calls_for_workers and "inline" not in run.unused():
        experiment = replace(experiment, run=inline)
    preflight(experiment, is_sent)
    require_trackers(() if is_sent else run.track)
    if config.stops_early and not run.eval_every:
        raise ConfigError(
            "Early stopping goes by evaluations. Raise eval_every, or switch early_stopping off."
        )
    require_picklable((settings, metrics), "a trial")
    return experiment


def _in_name(value: Any) -> str:
    """Safe in a path, a URI and a shell. Where that loses something, a digest keeps two values apart."""
    if isinstance(value, list):
        return "-".join(map(_in_name, value)) or "none"
    text = "none" if value is None else show(value)
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_")
    return text if safe == text else f"{safe[:40]}_{_digest(text)}"


def _shortened(parts: Sequence[str]) -> list[str]:
    text = ",".join(parts)
    safe = re.sub(r"[^A-Za-z0-9_.,=-]", "_", text)[:_LONGEST_NAME]
    return list(parts) if safe == text else [f"{safe}_{_digest(text)}"]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]
