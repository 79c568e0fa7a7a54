"""The settings that covey ships for well-known envs: `presets/ALGORITHM/NAME.toml` in the package."""

import importlib.resources
from dataclasses import dataclass, field
from typing import Any

from covey.actors.envs.source import EnvSource
from covey.common.config_file import parse_config
from covey.common.errors import ConfigError, suggest


@dataclass(frozen=True)
class Preset:
    name: str = "off"
    envs: tuple[str, ...] = ()
    """The ids that it is picked for. "Atari" stands for every game."""
    settings: dict[str, Any] = field(default_factory=dict)


def presets_of(algorithm: str) -> dict[str, Preset]:
    folders = {folder.name: folder for folder in (importlib.resources.files("covey") / "presets").iterdir()}
    presets = {}
    for file in sorted(folders[algorithm].iterdir() if algorithm in folders else (), key=str):
        name, settings = file.name.removesuffix(".toml"), parse_config(file.read_bytes(), str(file))
        presets[name] = Preset(name, tuple(settings.pop("envs")), settings)
    return presets


def find_preset(choice: str, algorithm: str, source: EnvSource) -> Preset:
    """`choice` is the `preset` setting."""
    presets = presets_of(algorithm)
    if choice == "auto":
        return next((preset for preset in presets.values() if _id_of(source) in preset.envs), Preset())
    if choice != "off" and choice not in presets:
        raise ConfigError(
            f"{algorithm} has no preset '{choice}'.{suggest(choice, presets)} "
            f"Choose from: {', '.join(['auto', 'off', *presets])}."
        )
    return presets.get(choice, Preset())


def _id_of(source: EnvSource) -> str | None:
    """None unless it is a registered env as it stands. Arguments can make it another task altogether."""
    if callable(source.maker) or source.args.keys() - {"render_mode"}:
        return None
    return "Atari" if source.is_atari else source.name
