"""What a run began with besides its settings. The files that those name may since have changed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from covey.cluster.checkpoints.changes import changes
from covey.cluster.planning.data_setting import data_of
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.training import initial_weights
from covey.cluster.rundir.storage import Storage, path_of
from covey.common.digests import digest_of
from covey.common.state import Columns, decode, encode

START = "start.safetensors"


@dataclass(frozen=True)
class Start:
    weights: Columns | None
    """Those of `init_from`."""
    prefill: str | None
    """A digest of the recorded transitions, which are too large to keep."""

    @classmethod
    def of(cls, experiment: Experiment, weights: Columns | None = None) -> "Start":
        """From the files as they are now, unless `weights` stand in for `init_from`."""
        return cls(weights or initial_weights(experiment), _prefill_digest(experiment))

    @classmethod
    def read(cls, storage: Storage) -> "Start | None":
        if not storage.exists(START):
            return None
        state = decode(storage.read(START), path_of(storage, START))
        return cls(state["weights"], state["prefill"])

    def write(self, storage: Storage) -> None:
        if self.weights or self.prefill:
            storage.write(START, encode(vars(self)))
        else:
            storage.delete(START)


def start_again(storage: Storage, experiment: Experiment, before: Mapping[str, Any]) -> Start:
    """With the weights that the run first had, unless its settings are no longer those `before`."""
    deciding = {"init_from", "algorithm", "network", "env", "env_args", "wrappers"}
    changed = {name for name, one in changes(before, experiment.stored()).items() if one.before or one.after}
    kept = None if changed & {*deciding, *experiment.algorithm.fixed_settings} else Start.read(storage)
    return Start.of(experiment, kept.weights if kept else None)


def _prefill_digest(experiment: Experiment) -> str | None:
    if not experiment.run.prefill:
        return None
    from covey.learners.data.reading import read_rollouts

    return digest_of(
        array
        for rollout in read_rollouts(
            data_of(experiment.run.prefill), experiment.spaces, clip_actions=experiment.run.clip_actions
        )
        for array in (
            *(column for inputs in (rollout.inputs, *rollout.finals.values()) for column in inputs.values()),
            *(rollout.action, rollout.reward, rollout.terminated, rollout.truncated),
        )
    )
