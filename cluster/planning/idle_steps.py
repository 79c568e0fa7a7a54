"""Seeing to it that a run learns up to the end of its budget."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from covey.cluster.planning.commands import with_settings
from covey.cluster.planning.experiment import Experiment
from covey.common.errors import ConfigError
from covey.learners.algorithm import Progress

_VITAL = ("anneal_rate_to", "anneal_clip_to")
"""What these anneal stops the learning when it reaches 0. A bonus or a noise may well end there."""


def _spent(experiment: Experiment, steered: Mapping[str, Any], steps: int) -> str | None:
    """What has fallen to 0 by this step."""
    algorithm, run = with_settings(experiment, steered), experiment.run
    horizon = run.anneal_steps or run.steps
    if algorithm.rate(Progress(steps, 0, horizon)) <= 0:
        return "learning rate"
    return "clip range" if steps >= horizon and getattr(algorithm, "anneal_clip_to", None) == 0 else None


def with_live_schedules(
    experiment: Experiment, given: Collection[str], steered: Mapping[str, Any]
) -> tuple[Experiment, str | None]:
    """Stretch schedules that would reach 0 within the budget. Also gives what to say of that.

    `given` names the settings that the user has just given, and `steered` has those that a loop had changed.
    """
    run = experiment.run
    if not (what := _spent(experiment, steered, run.steps - 1)):
        return experiment, None
    stretched = replace(experiment, run=run.replace(anneal_steps=run.steps))
    if _spent(stretched, steered, run.steps - 1):
        raise ConfigError(f"The {what} is 0 before the budget ends, so those steps would teach nothing.")
    problem = f"The {what} would be 0 from step {run.anneal_steps:,} of {run.steps:,} on"
    if "anneal_steps" in given:
        raise ConfigError(
            f"{problem}, and the rest would teach nothing. Leave anneal_steps out, or anneal to more than 0."
        )
    return stretched, f"{problem}, so the schedules now run to the end of the budget."


def with_constant_rate(experiment: Experiment, steps: int) -> Experiment:
    """For a new learning rate that is given at `steps`. If the old one had run out, the new one stays."""
    if _spent(experiment, {}, steps) != "learning rate":
        return experiment
    algorithm = experiment.algorithm
    ended = {name: 1.0 for name in _VITAL if getattr(algorithm, name, None) == 0}
    return replace(experiment, algorithm=algorithm.replace(**ended))


def with_room_to_learn(experiment: Experiment, given: Collection[str]) -> tuple[Experiment, str | None]:
    """Cut a default warm-up that would take a new run's whole budget. Also gives what to say of that."""
    algorithm, half = experiment.algorithm, experiment.run.steps // 2
    may_cut = "warmup_steps" in type(algorithm).model_fields and "warmup_steps" not in given
    if not (may_cut and only_warms_up(experiment) and (replay := algorithm.replay())):
        return experiment, None
    if half < replay.in_steps(replay.batch_size, 0)[0]:  # Too little for one minibatch.
        return experiment, None
    cut = replace(experiment, algorithm=algorithm.replace(warmup_steps=half))
    return cut, f"The warm-up would take the whole budget, so it is cut to {half:,} steps."


def only_warms_up(experiment: Experiment) -> bool:
    run, replay = experiment.run, experiment.algorithm.replay()
    return bool(replay and replay.warmup * replay.steps_per_insert >= run.steps)
