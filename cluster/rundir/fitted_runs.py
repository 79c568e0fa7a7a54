"""Telling a fit's directory from a training run's. This loads neither pyarrow nor torch."""

import shlex
from collections.abc import Mapping
from typing import Any

from covey.common import references
from covey.common.errors import ConfigError


def is_fit(config: Mapping[str, Any]) -> bool:
    return "data" in config


def how_to_go_on(config: Mapping[str, Any], location: str) -> str:
    if not is_fit(config):
        return shlex.join(["covey", "resume", location])
    env = [config["algorithm"], "ENV"] if references.is_unsaved(config["env"]) else []
    return shlex.join(["covey", "train", *env, "--init-from", location])


def refuse_to_resume_a_fit(config: Mapping[str, Any], location: str) -> None:
    if is_fit(config):
        raise ConfigError(
            f"{location} was fitted to data, and has no checkpoint to resume. To learn on from its policy, "
            f"run `{how_to_go_on(config, location)}`. For more epochs, run `covey fit` with a new --dir."
        )
