"""From the user's settings to a checked experiment, before anything starts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from covey.actors.envs.adapters.masks import described_origin
from covey.actors.envs.arguments import read_argument, what_is_hidden
from covey.actors.envs.backends.autoreset import NEXT_STEP
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.probe import Probe, probe, require_stacked
from covey.actors.envs.source import EnvSource
from covey.actors.spaces import Spaces
from covey.cluster.planning.data_setting import Demos
from covey.cluster.planning.envs.opponents import find_opponents
from covey.cluster.planning.envs.seating import require_several_agents, seated
from covey.cluster.planning.envs.simulators import suited_to
from covey.cluster.planning.envs.teams import Tables, team_for
from covey.cluster.planning.experiment import Experiment, source_of, with_stored_env
from covey.cluster.planning.merging import (
    build,
    built_in_names,
    require_applicable,
    run_values,
    with_defaults,
    with_inherited,
)
from covey.cluster.planning.presets import Preset, find_preset
from covey.cluster.planning.run_config import NEEDS_REPLAY, RunConfig
from covey.cluster.planning.sources import sources_of, sources_of_opponents
from covey.cluster.rundir.reading import find_policy
from covey.common import references
from covey.common.errors import ConfigError, explaining_exits
from covey.common.metrics import Metric, metrics_of_info
from covey.common.settings import having, plain, require_defaults, require_known
from covey.common.state import Columns
from covey.learners.algorithm import OF_THE_WEIGHTS, Algorithm, adapted, compiles_by_default
from covey.learners.memory import MemorySettings, cell_factory, cell_of
from covey.learners.registry import BUILT_IN, algorithm_name, find_algorithm, stored_settings
from covey.learners.team.settings import Team


def plan(
    given: Mapping[str, Any], resumed: Mapping[str, Any] | None = None, metrics: Sequence[Metric] = ()
) -> Experiment:
    """`given` has the user's settings, `algorithm` and `env`. `resumed` is a saved run's config."""
    references.forget_edited_files()
    settings = with_inherited({name: value for name, value in given.items() if name != "policy"}, resumed)
    tables = Tables.of(given.get("policy"), settings.pop("policy", None))
    if "algorithm" not in settings or "env" not in settings:
        require_known(settings, ["algorithm", "env", *built_in_names()])
        raise ConfigError("Name an algorithm and an env, as in `covey train ppo CartPole-v1`.")
    kind, env = find_algorithm(settings.pop("algorithm")), settings.pop("env")
    require_applicable(settings, kind, RunConfig.model_fields)
    chosen = RunConfig.checked_alone(run_values(settings, kind))
    if chosen.init_from and chosen.policies and not resumed and {*chosen.policies} != tables.stored.keys():
        has = " and ".join(tables.stored) or "one policy"
        raise ConfigError(f"A run has the policies of its init_from, which has {has}. Leave policies out.")
    source = source_of(env, chosen)
    if resumed:
        preset = _kept_preset(resumed, chosen.preset)
    else:
        preset = find_preset(chosen.preset, algorithm_name(kind), source)
    values = with_defaults(settings, kind, preset)
    algorithm, run = build(kind, values, given), build(RunConfig, run_values(values, kind), given)
    eval_args = {key: read_argument(key, value, "eval_env_args") for key, value in run.eval_env_args.items()}
    run = with_stored_env(run, source)
    algorithm.network_factory()
    cell_factory(algorithm)

    with explaining_exits():
        seating = replace(tables.seating(run), with_state=algorithm.needs_state())
        needs_goals = bool((replay := algorithm.replay()) and replay.relabelled)
        found = probe(
            *(source, run.envs_per_actor, run.action_mask, run.frame_stack, seating, not resumed),
            seed=run.seed,
            needs_goals=needs_goals,
        )
    _refuse_unsaved_statistics(found, resumed)
    run, notes = _with_findings(run, found, given, resumed)
    source = found.source
    if roster := found.roster:
        if roster.groups and "envs_per_actor" not in settings:  # Each policy gets a round of the usual size.
            run = run.replace(envs_per_actor=run.envs_per_actor * len(roster.groups))
        run = seated(run, roster, is_size_given="envs_per_actor" in given)
        if roster.groups:
            own = {name: value for name, value in given.items() if name != "algorithm"}
            team, found = team_for(found, run, tables, kind, values, own)
            algorithm, roster = team.model_copy(update={"envs": run.total_envs}), found.roster
    elif tables.given:
        raise ConfigError(f"policy is for PettingZoo envs, and {source.name} has one agent. Leave it out.")
    else:
        require_several_agents(run, source.name)
    if found.vector_size not in (None, run.envs_per_actor) and "envs_per_actor" in settings:
        raise ConfigError(
            f"{source.name} makes a vector of {found.vector_size} envs, but envs_per_actor is "
            f"{run.envs_per_actor}. Leave that out, or let the factory take a num_envs argument."
        )
    run = run.replace(envs_per_actor=found.vector_size or run.envs_per_actor)
    run, algorithm, more_notes = suited_to(found, run, algorithm, settings)
    run = run.replace(**_derived_defaults(run, algorithm, found.spaces, source))
    algorithm, spaces = adapted(algorithm, found.spaces)
    algorithm = algorithm.fit(spaces, run.anneal_steps or run.steps)
    _require_consistent(run, algorithm)
    is_on_device = found.can_step_on_device and found.arrays.device.startswith(run.actor_device)
    recipe = EnvRecipe(
        source, spaces, run.native_envs, run.action_mask, roster, found.arrays, is_on_device, needs_goals
    )
    if given.get("clip_actions") and not (run.prefill or run.demos):
        raise ConfigError("clip_actions has no effect without prefill or demos. Leave it out.")
    demos = (
        Demos.read(run.demos, spaces, algorithm, bool(run.clip_rewards), run.clip_actions)
        if run.demos
        else None
    )
    # A replay checks each frame as it stores it.
    is_unchecked = not (resumed or algorithm.replay() or source.instance)
    if spaces.frame_stack > 1 and "frame_stack" in given and is_unchecked:
        require_stacked(recipe)
    experiment = Experiment(
        algorithm,
        run,
        recipe,
        metrics=(*metrics, *metrics_of_info(run.info_metrics, metrics)),
        sources=sources_of(source, algorithm) | ({"demos": {demos.digest: "its content"}} if demos else {}),
        warnings=(*found.warnings, *preset.warnings, *([] if resumed else what_is_hidden(dict(run)))),
        notes=(*notes, *more_notes),
        cannot_split=_cannot_split(recipe, found.vector_size),
        eval_args=eval_args,
        demos=demos,
    )
    _require_room_beside_demos(experiment)
    _require_fit_for_evaluation(experiment, resumed)
    _require_envs_for_processes(experiment)
    return _with_opponents(experiment) if roster else experiment


def _refuse_unsaved_statistics(found: Probe, resumed: Mapping[str, Any] | None) -> None:
    """A run that has such a wrapper already goes on, since its policy depends on it."""
    is_kept = resumed and len(found.source.wrappers) <= len(resumed.get("wrappers", ()))
    if found.warnings and not is_kept:
        raise ConfigError(" ".join(found.warnings))


def _with_findings(
    run: RunConfig, found: Probe, given: Mapping[str, Any], resumed: Mapping[str, Any] | None
) -> tuple[RunConfig, list[str]]:
    """With what was found out about the env, and the sentences that say so."""
    source, notes = found.source, []
    if run.autoreset and found.vector_size is None and "autoreset" in given:
        raise ConfigError(f"autoreset is for vector envs, and {source.name} is none. Leave it out.")
    # A run from before modes were tried was stepped as next-step, so for it that is no change.
    if source.autoreset != run.autoreset and not (resumed and source.autoreset == NEXT_STEP):
        run = run.replace(autoreset=source.autoreset)
        notes.append(f"The env declares no autoreset mode. Trying it showed {source.autoreset}.")
    if run.action_mask and source.mask_from != run.action_mask_from:
        run = run.replace(action_mask_from=source.mask_from)
        notes.append(
            f"The env's action mask is applied, from {described_origin(source.mask_from)}. "
            "--no-action-mask leaves it out."
        )
    return run, notes


def _cannot_split(recipe: EnvRecipe, vector_size: int | None) -> str | None:
    if recipe.source.instance:
        return "it exists only once"
    if vector_size:
        return "it is a vector env. Name a single env"
    is_native = recipe.native and recipe.source.has_native_form
    return (
        "it is stepped in its native vector form. --no-native-envs steps single ones" if is_native else None
    )


def _require_room_beside_demos(experiment: Experiment) -> None:
    run, replay = experiment.run, experiment.algorithm.replay()
    if run.demos and replay and replay.batch_size - experiment.demo_rows < (run.shards or 1):
        raise ConfigError(
            f"demo_share = {run.demo_share:g} leaves some shard no part in a minibatch. "
            "Lower it, or raise the batch size."
        )


def _require_envs_for_processes(experiment: Experiment) -> None:
    run = experiment.run
    if run.first_processes > (envs := run.actors * experiment.envs_in_actor):
        raise ConfigError(
            f"processes = {run.processes} is more than the run's {envs} envs. Use at most {envs}."
        )
    most, what = (
        (envs, f"the run's {envs} envs") if run.processes == "auto" else (run.first_processes, "processes")
    )
    if (run.min_processes or 1) > most:
        raise ConfigError(f"min_processes = {run.min_processes} is more than {what}. Lower it.")


def _with_opponents(experiment: Experiment) -> Experiment:
    run, training, evaluation = experiment.run, experiment.recipe.roster, experiment.evaluation_recipe.roster
    assert training and evaluation
    found = {
        "opponent": find_opponents(run.opponent, training),
        "eval_opponent": find_opponents(run.eval_opponent, evaluation),
    }
    # A run that is named may since have trained on, which a resume then notices.
    sources = {name: sources_of_opponents(one) for name, one in found.items() if one and one.members}
    return replace(
        experiment,
        sources=experiment.sources | sources,
        opponent=found["opponent"],
        eval_opponent=found["eval_opponent"],
    )


def _require_fit_for_evaluation(experiment: Experiment, resumed: Mapping[str, Any] | None) -> None:
    run, source, roster = experiment.run, experiment.evaluation_recipe.source, experiment.recipe.roster
    if source.instance or not (run.eval_env_args or (run.eval_every and "evaluation" in source.asks_for)):
        return
    with explaining_exits():
        found = probe(source, 1, run.action_mask, run.frame_stack, roster.seating if roster else None)
    _refuse_unsaved_statistics(found, resumed)
    spaces = found.spaces
    ours, theirs = experiment.spaces.to_json(), spaces.to_json()
    for name in ("observation_space", "action_space", "masked"):
        if ours[name] != theirs[name]:
            raise ConfigError(
                f"The env for evaluation has {name} = {getattr(spaces, name)}, and the one for training "
                f"{getattr(experiment.spaces, name)}. One policy has to fit both, so change only what leaves "
                "the spaces alone."
            )


def _kept_preset(resumed: Mapping[str, Any], choice: str) -> Preset:
    """Only its name: the run has saved the values, and the preset may have changed since."""
    name = resumed.get("preset", "off")
    if choice not in ("auto", name):
        raise ConfigError(
            f"Cannot resume: preset was '{name}', and is now '{choice}'. A preset applies when a run is "
            "created; to change a setting, give that setting."
        )
    return Preset(name)


def initial_weights(experiment: Experiment) -> Columns | None:
    if experiment.run.init_from is None:
        return None
    file, now = find_policy(experiment.run.init_from), stored_settings(experiment.algorithm)
    if bool(file.description.policies) != isinstance(experiment.algorithm, Team):
        raise ConfigError(
            "init_from has to have as many policies as this run. `covey export --policy` takes one out."
        )
    _require_like_algorithm(file.description.algorithm, type(experiment.algorithm))
    Spaces.from_json(file.description.spaces).require_same(
        experiment.spaces, ("observation_space", "action_space")
    )
    has_memory = cell_of(experiment.algorithm) is not None
    had_memory = any(name.startswith("tower.cell.") for name in file.weights)
    common = (MemorySettings if has_memory or had_memory else Algorithm).fixed_settings
    own = having(type(experiment.algorithm), OF_THE_WEIGHTS)
    # A setting that is newer than the policy was at its default.
    fields = type(experiment.algorithm).model_fields
    saved = (
        plain({name: fields[name].default for name in now.keys() & fields.keys()}) | file.description.settings
    )
    for name in (*common, *(name for name in own if name in file.description.settings)):
        if (before := saved.get(name)) != now.get(name):
            raise ConfigError(
                f"init_from has {name} = {before}, and this run {now.get(name)}. Leave {name} out."
            )
    return file.weights


def _require_like_algorithm(before: str, kind: type[Algorithm]) -> None:
    """An algorithm of the user's own may fit any policy, which only its network can tell."""
    for name, built_in in BUILT_IN.items():
        if issubclass(kind, built_in) and before in BUILT_IN and before != name:
            raise ConfigError(
                f"init_from is a policy of {before.upper()}, whose network {name.upper()} cannot use: train "
                f"on with {before}, or carry its play over with `covey record` and `covey fit {name}`."
            )


def _derived_defaults(
    run: RunConfig, algorithm: Algorithm, spaces: Spaces, source: EnvSource
) -> dict[str, Any]:
    """Values for the settings whose default depends on the run. They are saved, and never derived again."""
    tenth = min(250_000, max(5_000, run.steps // 10))
    eval_every = run.eval_every or (tenth if run.stop_at_return is None else tenth // 5)
    has_images = any(
        part.channel_axes is not None and math.prod(part.shape) > 4_096 for part in spaces.parts.values()
    )
    is_heavy = has_images or max(algorithm.hidden, default=0) >= 1_024
    replay = algorithm.replay()
    derived = {
        "anneal_steps": run.steps,
        "frame_stack": spaces.frame_stack,
        "clip_rewards": source.is_atari,
        "shards": 1 if replay else None,
        "learner_threads": 4 if is_heavy and run.learners == 1 else 1,
        "compile": compiles_by_default(algorithm, run.steps),
        "eval_every": eval_every,
        "checkpoint_every": tenth // eval_every * eval_every or tenth,
        "checkpoint_share": 0.1 if run.checkpoint_every is None else 1.0,
        "log_every": max(1_000, run.steps // 1_000),
    }
    return {name: value for name, value in derived.items() if getattr(run, name) is None}


def _require_consistent(run: RunConfig, algorithm: Algorithm) -> None:
    replay = algorithm.replay()
    if replay is None:
        complaint = f"has no effect with {type(algorithm).__name__}, which has no replay. Leave it out."
        if isinstance(algorithm, Team):
            complaint = (
                "is for a run with one policy. With several, a replay lies in the learner. Leave it out."
            )
        require_defaults(run, having(RunConfig, NEEDS_REPLAY), complaint)
        return
    for name, instead in run.rules.unused_with_replay.items():
        require_defaults(
            run, [name], f"has no effect on a replay with schedule = '{run.schedule}'. {instead}."
        )
    items = math.ceil(replay.samples_for(run.envs_per_actor * run.rollout_steps)) + replay.batch_size
    least, _ = replay.in_steps(items, 0)
    if run.sample_slack is not None and run.sample_slack < least:
        raise ConfigError(
            f"sample_slack = {run.sample_slack:,} would deadlock: actors would lack room for a rollout, "
            f"and the learner a whole minibatch. Give at least {least:,}."
        )
    unit = " in sequences" if replay.sequences else ""
    limits = {
        "the number of envs": run.total_envs,
        f"the batch size{unit}": replay.batch_size,
        f"the replay capacity{unit}": replay.capacity,
    }
    for what, limit in limits.items():
        if (run.shards or 1) > limit:
            raise ConfigError(f"shards = {run.shards} is more than {what}, {limit}. Use fewer shards.")
