"""Minari datasets on this machine as batches of rows. Nothing is ever downloaded."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from covey.actors.envs.arguments import store_arguments
from covey.actors.envs.registry import describe_entry_point, entry_point_of
from covey.actors.spaces import Spaces
from covey.common import trust
from covey.common.errors import ConfigError, require_extra, suggest
from covey.common.locations import Location
from covey.learners.data import schema
from covey.learners.data.trajectories import ListRows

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
        if has_id:
            wanted = name.removeprefix(schema.MINARI)
            if wanted not in (local := minari.list_local_datasets()):
                raise ConfigError(
                    f"There is no Minari dataset '{wanted}' on this machine.{suggest(wanted, local)} Covey "
                    f"downloads nothing: run `minari download {wanted}`, or set MINARI_DATASETS_PATH."
                )
            folder = minari.storage.get_dataset_path(wanted)
        stored = json.loads((folder / "data/metadata.json").read_bytes())
        if not {"observation_space", "action_space"} <= stored.keys():  # Minari then makes the env to ask it.
            spec = json.loads(stored["env_spec"])
            for code in (spec, *spec["additional_wrappers"]):
                trust.require_trusted({"env": code["entry_point"]}, name)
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
        if is_known and spec.id not in gym.registry:  # The recording has the arguments and wrappers apart.
            entry_point = describe_entry_point(EnvSpec(spec.id, spec.entry_point))
        else:
            entry_point = entry_point_of(spec and spec.id)
        return schema.Recording(
            format=schema.FORMAT,
            spaces=spaces.to_json(),
            env=spec.id if is_known else _UNKNOWN_ENV,
            env_args=store_arguments(_own_arguments(spec)) if is_known else {},
            env_entry_point=entry_point,
            is_atari=False,
            wrappers=[_reference(wrapper) for wrapper in wrappers] if is_known else [],
        )

    def batches(self, size: int) -> Iterator[ListRows]:
        for episode in self._episodes():
            columns = self._columns_of(episode)
            for first in range(0, len(episode.rewards), size):
                yield ListRows(columns, f"{self._where}, episode {episode.id}", first, size)

    def _episodes(self) -> Iterator[Any]:
        with _reading(self._where):
            if self._dataset.total_episodes:
                yield from self._dataset.iterate_episodes()

    def _columns_of(self, episode: Any) -> dict[str, Any]:
        """Minari has an array for each leaf of a space. Observations and masks have a row more than steps."""
        before, after = slice(len(episode.rewards)), slice(1, len(episode.rewards) + 1)
        columns = {
            **_by_leaf(schema.OBS, episode.observations, before),
            **_by_leaf(schema.NEW_OBS, episode.observations, after),
            **_by_leaf(schema.ACTIONS, episode.actions, before),
            schema.REWARDS: episode.rewards,
            schema.TERMINATEDS: episode.terminations[before],
            schema.TRUNCATEDS: episode.truncations[before],
        }
        masks = (episode.infos or {}).get("action_mask")
        if masks is not None and isinstance(self._dataset.action_space, gym.spaces.Discrete):
            columns |= {schema.MASKS: masks[before], schema.NEW_MASKS: masks[after]}
        return columns


def _by_leaf(name: str, nested: Any, rows: slice) -> dict[str, Any]:
    if not isinstance(nested, dict | tuple):
        return {name: nested[rows]}
    items = nested.items() if isinstance(nested, dict) else enumerate(nested)
    return dict(pair for key, item in items for pair in _by_leaf(f"{name}.{key}", item, rows).items())


def _own_arguments(spec: EnvSpec) -> dict[str, Any]:
    """Those that the id does not bring by itself."""
    usual = gym.registry.get(spec.id)
    implied = {**usual.kwargs, "max_episode_steps": usual.max_episode_steps} if usual else {}
    given = {**spec.kwargs, "max_episode_steps": spec.max_episode_steps}
    given.pop("render_mode", None)
    return {name: value for name, value in given.items() if value != implied.get(name)}


def _reference(wrapper: Any) -> str:
    return f"{wrapper.entry_point}({', '.join(f'{key}={value!r}' for key, value in wrapper.kwargs.items())})"
