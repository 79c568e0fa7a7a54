"""What a resume may change, and what each change costs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from covey.actors.envs.arguments import are_same_arguments, without_secrets
from covey.actors.spaces import Spaces
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.run_config import KEEPS_WEIGHTS, NEW_SCORE, RunConfig
from covey.cluster.rundir.manifest import Manifest
from covey.common.errors import ConfigError
from covey.common.references import is_unsaved, name_in, split_call
from covey.common.settings import FIXED, having, plain
from covey.common.settings.config_file import ARGUMENT_TABLES, with_flat_policies
from covey.learners.algorithm import Algorithm
from covey.learners.team.settings import Team

_NAMES = ("algorithm", "env", "network", "memory")


@dataclass(frozen=True)
class Change:
    name: str
    before: Any
    after: Any
    keeps_exact: bool = False
    edited: str = ""
    """For a change of code under the same name: which code."""

    def __str__(self) -> str:
        if self.edited:
            what = {"demos": "data of the demos"}.get(self.name, f"code of the {self.name}")
            what = self.name if self.name.endswith("opponent") else what
            return f"the {what} has changed ({self.edited})"
        before, after = ("unset" if value is None else repr(value) for value in (self.before, self.after))
        return f"{self.name} was {before}, and is now {after}"


def changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Change]:
    saved, now = with_flat_policies(without_secrets(saved)), with_flat_policies(now)
    found = {name: Change(name, saved.get(name), now.get(name)) for name in {**saved, **now}}
    return {name: change for name, change in found.items() if not _is_same(name, change.before, change.after)}


def _of_members(algorithm: Algorithm) -> dict[str, Algorithm]:
    """By the prefix of its settings."""
    members = algorithm.members if isinstance(algorithm, Team) else ()
    return {f"policy.{one.name}.": one.algorithm for one in members}


def changed_settings(manifest: Manifest, experiment: Experiment) -> dict[str, Change]:
    """A setting that is newer than the checkpoint, or did not apply then, was at its default."""
    fields = RunConfig.model_fields | type(experiment.algorithm).model_fields
    now = experiment.stored()
    defaults = plain({name: fields[name].default for name in now.keys() & fields.keys()})
    harmless = having(RunConfig, KEEPS_WEIGHTS) - type(experiment.algorithm).model_fields.keys()
    idle = set(experiment.algorithm.unused())
    for prefix, own in _of_members(experiment.algorithm).items():
        defaults |= plain({prefix + name: type(own).model_fields[name].default for name in own.values()})
        idle |= {prefix + name for name in own.unused()}
    now = with_flat_policies(now)
    return _edits(manifest, experiment) | {
        name: replace(change, keeps_exact=name in harmless)
        for name, change in changes(defaults | with_flat_policies(manifest.config), now).items()
        if name in now or name not in idle
    }


def evaluates_another_task(manifest: Manifest, experiment: Experiment) -> bool:
    """Whether the scores from before the resume cannot be compared with those from now on."""
    changed = changed_settings(manifest, experiment).keys() - type(experiment.algorithm).model_fields.keys()
    if changed & {"env", *having(RunConfig, NEW_SCORE)}:
        return True
    return not are_same_arguments(_evaluation_args(manifest.config), _evaluation_args(experiment.stored()))


def _evaluation_args(config: Mapping[str, Any]) -> dict[str, Any]:
    own = config.get("eval_env_args")  # An algorithm may have a setting of that name.
    return {**config.get("env_args", {}), **(own if isinstance(own, dict) else {})}


def _edits(manifest: Manifest, experiment: Experiment) -> dict[str, Change]:
    edits, now = {}, experiment.stored()
    for name, digests in experiment.sources.items():
        before, after = manifest.config.get(name), now.get(name)
        if name not in manifest.sources:  # Its code is not known, so the file's name has to tell.
            if (
                ".py:" in str(before)
                and ".py:" in str(after)
                and Path(str(before)).name != Path(str(after)).name
            ):
                edits[name] = Change(name, before, after, edited=f"{before} is now {after}")
        elif differing := digests.keys() ^ manifest.sources[name].keys():
            pieces = {(manifest.sources[name] | digests)[digest] for digest in differing}
            keeps_exact = name in having(RunConfig, KEEPS_WEIGHTS)
            edits[name] = Change(name, before, after, keeps_exact, ", ".join(sorted(pieces)))
    return edits


def platform_changes(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """What the checkpoint did not record is not compared."""
    return [str(change) for name, change in changes(saved, now).items() if name in saved]


def _is_same(name: str, before: Any, after: Any) -> bool:
    if name == "wrappers" and isinstance(before, list) and isinstance(after, list):
        return len(before) == len(after) and all(map(_is_same_wrapper, before, after))
    if name in ARGUMENT_TABLES and isinstance(before, dict) and isinstance(after, dict):
        return are_same_arguments(before, after)
    if name.partition(".")[0] in ARGUMENT_TABLES:  # A sweep compares them one by one.
        return are_same_arguments({name: before}, {name: after})
    if (name.rpartition(".")[2] if name.startswith("policy.") else name) in _NAMES and before and after:
        if is_unsaved(before) or is_unsaved(after):  # Only their code can be compared.
            return True
        if ":" in before and ":" in after:  # The file may have moved.
            return bool(before.rpartition(":")[2] == after.rpartition(":")[2])
    return bool(before == after)


def _is_same_wrapper(before: Any, after: Any) -> bool:
    (old, old_call), (new, new_call) = split_call(str(before)), split_call(str(after))
    return is_unsaved(old) or is_unsaved(new) or (name_in(old), old_call) == (name_in(new), new_call)


def require_resumable(manifest: Manifest, experiment: Experiment) -> None:
    changed = changed_settings(manifest, experiment)
    members = _of_members(experiment.algorithm).items()
    of_members = [
        prefix + name for prefix, own in members for name in ("algorithm", "agents", *own.fixed_settings)
    ]
    for name in ("algorithm", *having(RunConfig, FIXED), *experiment.algorithm.fixed_settings, *of_members):
        if name in changed and not changed[name].edited:
            raise ConfigError(
                f"Cannot resume: {changed[name]}. What was saved depends on it; start a new run to change it."
            )
    saved = Spaces.from_json(manifest.spaces)
    saved.require_same(experiment.spaces, ("observation_space", "action_space", "masked", "frame_stack"))
