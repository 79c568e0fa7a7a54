"""Minari datasets on this machine as batches of rows. Nothing is ever downloaded."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from covey.actors.envs.arguments import store_arguments
from covey.actors.envs.registry import describe_entry_point, entry_point_of
from covey.actors.spaces import Spaces
from covey.actors.spaces.observations import BadValue
from covey.common import trust
from covey.common.errors import ConfigError, require_extra, suggest
from covey.common.locations import Location
from covey.common.state import Array
from covey.learners.data import schema
from covey.learners.data.validation import field_name

_UNKNOWN_ENV = "<not saved: its Minari dataset does not say how to make it>"


def minari_at(location: Location) -> "MinariData | None":
    """None unless it is `minari:ID`, or a dataset's folder."""
    name = os.fspath(location)
    folder = Path(name).expanduser()
    has_id = name.startswith(schema.MINARI)
    if not (has_id or os.path.isfile(folder / "data/metadata.json")):
        return None
    require_extra(f"Reading {name}", "minari", "minari", "h5py")
    import minari

    with _reading(name):
        if not has_id:
            return _opened(folder, name)
        wanted = name.removeprefix(schema.MINARI)
        if wanted not in (local := minari.list_local_datasets()):
            raise ConfigError(
                f"There is no Minari dataset '{wanted}' on this machine.{suggest(wanted, local)} Covey "
                f"downloads nothing: run `minari download {wanted}`, or set MINARI_DATASETS_PATH."
            )
        return _opened(minari.storage.get_dataset_path(wanted), name)


def _opened(folder: Path, name: str) -> "MinariData":
    import minari

    stored = json.loads((folder / "data/metadata.json").read_bytes())
    if not {"observation_space", "action_space"} <= stored.keys():  # Minari then makes the env, to ask it.
        spec = json.loads(stored["env_spec"])
        wrappers = [wrapper["entry_point"] for wrapper in spec["additional_wrappers"]]
        for entry_point in (spec["entry_point"], *wrappers):
            trust.require_trusted({"env": entry_point}, name)
    return MinariData(minari.MinariDataset(folder / "data"), name)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise ConfigError(f"Cannot read {name} as a Minari dataset: {error!r}") from None


class MinariData:
    def __init__(self, dataset: Any, where: str) -> None:
        self._dataset, self._where = dataset, where

    def columns(self) -> list[str]:
        first = next(self._episodes(), None)
        return [] if first is None else [*self._columns_of(first), schema.EPISODE]

    def recording(self) -> schema.Recording:
        dataset, spec = self._dataset, self._dataset.env_spec
        wrappers = list(spec.additional_wrappers) if spec else []
        is_known = spec is not None and all(wrapper.kwargs is not None for wrapper in wrappers)
        is_stacked = is_known and wrappers and wrappers[-1].name == "FrameStackObservation"
        stack = wrappers[-1].kwargs["stack_size"] if is_stacked else 1
        try:
            spaces = Spaces(dataset.observation_space, dataset.action_space, frame_stack=stack)
        except ConfigError as error:
            raise ConfigError(
                f"Cannot learn in the spaces of {self._where}. {error} To leave out entries of a Dict, name "
                "the env with --env, and add --wrapper \"FilterObservation(['KEY', ...])\"."
            ) from None
        is_own = is_known and spec.id not in gym.registry
        return schema.Recording(
            format=schema.FORMAT,
            spaces=spaces.to_json(),
            env=spec.id if is_known else _UNKNOWN_ENV,
            env_args=store_arguments(_own_arguments(spec)) if is_known else {},
            env_entry_point=_entry_point(spec) if is_own else entry_point_of(spec and spec.id),
            is_atari=False,
            wrappers=[_reference(wrapper) for wrapper in wrappers] if is_known else [],
        )

    def batches(self, size: int) -> Iterator["EpisodeRows"]:
        for episode in self._episodes():
            columns, steps = self._columns_of(episode), len(episode.rewards)
            for first in range(0, steps, size):
                rows = range(first, min(steps, first + size))
                yield EpisodeRows(columns, f"{self._where}, episode {episode.id}", rows)

    def _episodes(self) -> Iterator[Any]:
        with _reading(self._where):
            if self._dataset.total_episodes:
                yield from self._dataset.iterate_episodes()

    def _columns_of(self, episode: Any) -> dict[str, Any]:
        columns = {
            schema.OBS: episode.observations,
            schema.NEW_OBS: episode.observations,
            schema.ACTIONS: episode.actions,
            schema.REWARDS: episode.rewards,
            schema.TERMINATEDS: episode.terminations,
            schema.TRUNCATEDS: episode.truncations,
        }
        masks = (episode.infos or {}).get("action_mask")
        if masks is not None and isinstance(self._dataset.action_space, gym.spaces.Discrete):
            columns |= {schema.MASKS: masks, schema.NEW_MASKS: masks}
        return columns


def _own_arguments(spec: EnvSpec) -> dict[str, Any]:
    """Those that the id does not bring by itself."""
    usual = gym.registry.get(spec.id)
    implied = {**usual.kwargs, "max_episode_steps": usual.max_episode_steps} if usual else {}
    given = {**spec.kwargs, "max_episode_steps": spec.max_episode_steps}
    given.pop("render_mode", None)
    return {name: value for name, value in given.items() if value != implied.get(name)}


def _entry_point(spec: EnvSpec) -> str | None:
    """Without its arguments and wrappers, which the recording has by themselves."""
    return describe_entry_point(EnvSpec(spec.id, spec.entry_point))


def _reference(wrapper: Any) -> str:
    return f"{wrapper.entry_point}({', '.join(f'{key}={value!r}' for key, value in wrapper.kwargs.items())})"


class EpisodeRows:
    """Minari has an array for each leaf of a space. Observations and masks have one row more than steps."""

    def __init__(self, columns: Mapping[str, Any], where: str, rows: range) -> None:
        self._columns, self._count, self.where, self.first_row = columns, len(rows), where, rows.start
        self.names: Collection[str] = columns.keys()

    def numbers(self, column: str, shape: tuple[int, ...] = (), path: tuple[Any, ...] = ()) -> Array:
        leaf, field = self._columns[column], field_name(column, path)
        for key in path:
            keys = leaf if isinstance(leaf, dict) else range(len(leaf)) if isinstance(leaf, tuple) else ()
            if key not in keys:
                raise BadValue(field, "is missing")
            leaf = leaf[key]
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
            raise BadValue(field, "is no array of numbers")
        first = self.first_row + (column in (schema.NEW_OBS, schema.NEW_MASKS))
        values = leaf[first : first + self._count]
        if len(values) < self._count:
            raise BadValue(field, "is missing", len(values))
        if values.shape[1:] != shape:
            raise BadValue(field, f"has shape {values.shape[1:]}, and must have {shape}")
        return values

    def episodes(self) -> Array:
        return np.full(self._count, self.where, object)
