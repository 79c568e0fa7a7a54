"""Command-line flags, made from the settings' own declarations. The values are checked there too."""

import argparse
import ast
import json
import re
import sys
import typing
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NoReturn

from covey.actors.envs.arguments import from_variables
from covey.cli import OPEN_STORED_CODE
from covey.common import trust
from covey.common.config_file import ARGUMENT_TABLES
from covey.common.errors import ConfigError, suggest
from covey.common.foreign_names import translate
from covey.common.secrets import redacted
from covey.common.settings import Settings, spell

_NEGATIVE_NUMBER = re.compile(r"-\.?\d")

REPEATED = {
    "env_args": ("--env-arg", "KEY=VALUE", "a keyword argument for the env"),
    "eval_env_args": (
        "--eval-env-arg",
        "KEY=VALUE",
        "an argument for evaluation's envs, on top of --env-arg",
    ),
    "wrappers": (
        "--wrapper",
        "REF",
        'a wrapper, innermost first: module:Name, file.py:Name, or as in "FrameStackObservation(4)"',
    ),
    "track": ("--track", "wandb|mlflow", "a tracker that gets the config and the metrics"),
    "info_metrics": ("--info-metric", "KEY", "an entry of an episode's last info to report"),
    "prefill": ("--prefill", "DATA", "episodes for the replay: a Parquet file or folder, or minari:ID"),
}
"""By setting: its flag, what that takes, and its help."""


class Parser(argparse.ArgumentParser):
    """Mistakes are `ConfigError`s, and a misspelt flag gets the nearest right one."""

    def __init__(self, command: str, description: str, **options: Any) -> None:
        super().__init__(
            f"covey {command}",
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            **options,
        )
        self._negative_number_matcher = _NEGATIVE_NUMBER  # Or `--stop-at-return -1e2` would be two flags.
        self._tables: set[str] = set()
        if command in OPEN_STORED_CODE:
            self.add_argument(
                "--trust",
                action="store_true",
                help="run the code that a stored file names, even if you have never named it yourself",
            )

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def read(self, arguments: Sequence[str], elsewhere: Mapping[str, str] | None = None) -> dict[str, Any]:
        """The flags that were given. `elsewhere` explains flags that exist, but not here."""
        words = [_dashed(word) for word in arguments]
        for flag in self._unknown(words):
            raise ConfigError(self._explain(flag, elsewhere or {}))
        given = vars(self.parse_intermixed_args(words))
        for name in given.keys() & self._tables:
            given[name] = dict(_env_argument(pair, REPEATED[name][0]) for pair in given[name])
        given.pop("trust", None)  # `main` has seen to it.
        if secrets := from_variables(dict(pair.partition("=")[::2] for pair in given.pop("env_secrets", ()))):
            trust.remember({"env_args": secrets})
            given["env_args"] = given.get("env_args", {}) | secrets
        return given

    def _explain(self, flag: str, elsewhere: Mapping[str, str]) -> str:
        switched_on, flags = flag.replace("--no-", "--"), self._option_string_actions
        name, known = spell(switched_on[2:]), {spell(one[2:]) for one in flags}
        explained = elsewhere.get(switched_on)
        hint = translate(name, known, flag_of, only_known=explained is not None)
        if explained and not hint:
            return explained
        return f"There is no flag {flag}{' here' if explained else ''}.{hint or suggest(flag, flags)}"

    def skim(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The flags that are known so far. An unknown one is taken to have a value, and is passed over."""
        words = [_dashed(word) for word in arguments if word not in ("-h", "--help")]
        for flag in self._unknown(words):
            self.add_argument(flag, nargs="?", dest="unknown")
        known = vars(self.parse_known_intermixed_args(words)[0])
        return {name: value for name, value in known.items() if name not in (*self._tables, "env_secrets")}

    def _unknown(self, words: Sequence[str]) -> list[str]:
        flags = dict.fromkeys(word.partition("=")[0] for word in words if re.match("--[^=]", word))
        return [flag for flag in flags if flag not in self._option_string_actions]

    def add_repeated(self, name: str, group: Any = None) -> None:
        """The flag of a setting that is given once for each of its items."""
        flag, metavar, text = REPEATED[name]
        group = group or self
        # A user's algorithm may have a setting such as `wrapper`, which keeps its flag.
        names = dict.fromkeys((flag, flag_of(name)))
        flags = [one for one in names if one not in self._option_string_actions]
        group.add_argument(*flags, dest=name, action="append", metavar=metavar, help=f"{text}; once for each")
        if name == "env_args":
            group.add_argument(
                "--env-secret",
                dest="env_secrets",
                action="append",
                metavar="KEY=VARIABLE",
                help="an argument for the env from an environment variable, whose name alone is stored",
            )
        if name in ARGUMENT_TABLES:
            self._tables.add(name)
        else:
            group.add_argument(
                f"--no-{flag_of(name)[2:]}", dest=name, action="store_const", const=[], help="have none"
            )

    def add_env_args(self) -> None:
        self.add_repeated("env_args")

    def add_settings(
        self, title: str, kind: type[Settings], defaults: Mapping[str, Any] | None, skip: Collection[str] = ()
    ) -> None:
        """With `defaults` None, the help shows no defaults."""
        group = self.add_argument_group(title)
        for name, field in kind.model_fields.items():
            if name in skip:
                continue
            if name in REPEATED and "env_args" in kind.model_fields:  # Not an algorithm's of that name.
                self.add_repeated(name, group)
                continue
            default = None if defaults is None else defaults.get(name, field.default)
            text = (field.description or "").replace("%", "%%")
            options: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
            if field.annotation in (bool, bool | None):
                options = {"action": argparse.BooleanOptionalAction}
            elif typing.get_origin(field.annotation) is Literal:
                options = {"metavar": "|".join(map(str, typing.get_args(field.annotation)))}
            elif typing.get_origin(field.annotation) in (tuple, list):
                items = {"resources": "NAME=AMOUNT", "agents": "NAME"}
                options = {"nargs": "*", "metavar": items.get(name.rpartition("_")[2], "N")}
            group.add_argument(
                flag_of(name),
                dest=name,
                help=text if default in (None, ()) else f"{text} Default: {show(default)}.",
                **options,
            )
            if name == "preset":
                group.add_argument(
                    "--no-preset",
                    dest=name,
                    action="store_const",
                    const="off",
                    help="Short for --preset off.",
                )


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def show(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _dashed(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _env_argument(pair: str, flag: str) -> tuple[str, Any]:
    """The value is a Python literal, true or false, or a JSON list or object, and otherwise a string."""
    key, equals, text = pair.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"{flag} takes key=value, as in {flag} size=8, not '{redacted(pair)}'.")
    key, value = key.strip(), text.strip()
    if re.search("[\ud800-\udfff]", pair):  # How Python holds such bytes.
        raise ConfigError(f"{flag} {key!a} is not UTF-8 text. Convert it, or pass the name of a file.")
    with suppress(ValueError, SyntaxError, TypeError):
        return key, ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    if value.startswith(("{", "[")):
        with suppress(ValueError):
            return key, json.loads(value)
        print(
            f"Warning: {flag} {key} is neither JSON nor a Python literal, so the env gets the string "
            f"{redacted(text, key)!r}. The shell may have taken its quotes: put the whole argument in "
            "single ones.",
            file=sys.stderr,
        )
    return key, text
