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


def learning_throughout(
    experiment: Experiment, given: Collection[str], steered: Mapping[str, Any] | None = None
) -> Experiment:
    """With the changes that this takes, each among its warnings.

    `given` names the settings that the user has just given. `steered` has those that a loop had changed, and
    is None for a run that starts from step 0.
    """
    experiment = _with_live_schedules(experiment, given, steered or {})
    if steered is None and _only_warms_up(experiment):
        experiment = _with_room_to_learn(experiment, given)
    if not _only_warms_up(experiment):
        return experiment
    unless = " unless the recorded transitions fill it" if experiment.run.prefill else ""
    warning = f"The warm-up takes the whole budget, so nothing will be learned{unless}. Raise steps."
    return _saying(experiment, warning)


def _saying(experiment: Experiment, warning: str) -> Experiment:
    return replace(experiment, warnings=(*experiment.warnings, warning))


def _with_live_schedules(
    experiment: Experiment, given: Collection[str], steered: Mapping[str, Any]
) -> Experiment:
    """Stretches schedules that would reach 0 within the budget."""
    run = experiment.run
    if not (what := _spent(experiment, steered, run.steps - 1)):
        return experiment
    stretched = replace(experiment, run=run.replace(anneal_steps=run.steps))
    if _spent(stretched, steered, run.steps - 1):
        raise ConfigError(f"The {what} is 0 before the budget ends, so those steps would teach nothing.")
    problem = f"The {what} would be 0 from step {run.anneal_steps:,} of {run.steps:,} on"
    if "anneal_steps" in given:
        raise ConfigError(
            f"{problem}, and the rest would teach nothing. Leave anneal_steps out, or anneal to more than 0."
        )
    return _saying(stretched, f"{problem}, so the schedules now run to the end of the budget.")


def with_constant_rate(experiment: Experiment, steps: int) -> Experiment:
    """For a new learning rate that is given at `steps`. If the old one had run out, the new one stays."""
    if _spent(experiment, {}, steps) != "learning rate":
        return experiment
    algorithm = experiment.algorithm
    ended = {name: 1.0 for name in _VITAL if getattr(algorithm, name, None) == 0}
    return replace(experiment, algorithm=algorithm.replace(**ended))


def _with_room_to_learn(experiment: Experiment, given: Collection[str]) -> Experiment:
    """Cuts a default warm-up to half the budget, if that holds a minibatch."""
    algorithm, half, replay = experiment.algorithm, experiment.run.steps // 2, experiment.algorithm.replay()
    may_cut = "warmup_steps" in type(algorithm).model_fields and "warmup_steps" not in given
    if not (may_cut and replay and half >= replay.in_steps(replay.batch_size, 0)[0]):
        return experiment
    cut = replace(experiment, algorithm=algorithm.replace(warmup_steps=half))
    return _saying(cut, f"The warm-up would take the whole budget, so it is cut to {half:,} steps.")


def _only_warms_up(experiment: Experiment) -> bool:
    run, replay = experiment.run, experiment.algorithm.replay()
    return bool(replay and replay.warmup * replay.steps_per_insert >= run.steps)
