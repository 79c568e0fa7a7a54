"""The settings that covey ships for well-known envs: `presets/ALGORITHM/NAME.toml` in the package."""

import importlib.resources
from dataclasses import dataclass, field, replace
from typing import Any

from covey.actors.envs.adapters.wrappers import NamedWrapper
from covey.actors.envs.source import EnvSource
from covey.common.errors import ConfigError, suggest
from covey.common.settings.config_file import parse_config


@dataclass(frozen=True)
class Preset:
    name: str = "off"
    envs: tuple[str, ...] = ()
    """The ids that it is picked for. "Atari" stands for every game."""
    settings: dict[str, Any] = field(default_factory=dict)
    env_wrappers: tuple[str, ...] = ()
    """The wrappers that it was tuned with, and is picked for. It does not apply them."""
    warnings: tuple[str, ...] = ()


def presets_of(algorithm: str) -> dict[str, Preset]:
    folders = {folder.name: folder for folder in (importlib.resources.files("covey") / "presets").iterdir()}
    presets = {}
    for file in sorted(folders[algorithm].iterdir() if algorithm in folders else (), key=str):
        name, settings = file.name.removesuffix(".toml"), parse_config(file.read_bytes(), str(file))
        envs, wrappers = settings.pop("envs"), settings.pop("env_wrappers", ())
        presets[name] = Preset(name, tuple(envs), settings, tuple(wrappers))
    return presets


def find_preset(choice: str, algorithm: str, source: EnvSource) -> Preset:
    """`choice` is the `preset` setting."""
    presets = presets_of(algorithm)
    if choice == "auto":
        own = next((preset for preset in presets.values() if _id_of(source) in preset.envs), Preset())
        if own.envs and (difference := _difference(source, own)):
            warning = (
                f"The preset '{own.name}' is off, since {difference}, which may make it another task. "
                f"--preset {own.name} applies it anyway, and --no-preset ends this warning."
            )
            return Preset(warnings=(warning,))
        return own
    if choice != "off" and choice not in presets:
        raise ConfigError(
            f"{algorithm} has no preset '{choice}'.{suggest(choice, presets)} "
            f"Choose from: {', '.join(['auto', 'off', *presets])}."
        )
    return presets.get(choice, Preset())


def _id_of(source: EnvSource) -> str | None:
    if callable(source.maker):
        return source.name if "/" in source.name else source.reference  # PettingZoo's ids have a namespace.
    return "Atari" if source.is_atari else source.name


def _difference(source: EnvSource, preset: Preset) -> str | None:
    """How the env differs from the one that the preset was tuned on."""
    if arguments := sorted(source.args.keys() - {"render_mode"}):
        return f"the env has arguments ({', '.join(arguments)})"
    tuned = tuple(map(NamedWrapper.find, preset.env_wrappers))
    if [replace(wrapper, reference="") for wrapper in source.wrappers] == [
        replace(wrapper, reference="") for wrapper in tuned
    ]:
        return None
    if tuned:
        return f"it was tuned with other wrappers ({', '.join(preset.env_wrappers)})"
    return "the env has wrappers"
