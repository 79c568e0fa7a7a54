"""Command-line flags, made from the settings' own declarations. The values are checked there too."""

import argparse
import ast
import functools
import json
import re
import sys
import typing
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NoReturn

from pydantic.fields import FieldInfo

from covey.actors.envs.arguments import from_variables
from covey.cli import OPEN_STORED_CODE
from covey.cluster.planning.merging import ConfigFile
from covey.cluster.planning.run_config import RunConfig
from covey.common import trust
from covey.common.errors import ConfigError, suggest
from covey.common.secrets import redacted
from covey.common.settings import Items, Settings, spell
from covey.common.settings.config_file import ARGUMENT_TABLES
from covey.common.settings.foreign_names import translate
from covey.learners.registry import BUILT_IN

_NEGATIVE_NUMBER = re.compile(r"-\.?\d")


class Parser(argparse.ArgumentParser):
    """Mistakes are `ConfigError`s, and a misspelt flag gets the nearest right one."""

    def __init__(self, command: str, description: str, **options: Any) -> None:
        super().__init__(
            f"covey {command}",
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            conflict_handler="resolve",
            **options,
        )
        self._negative_number_matcher = _NEGATIVE_NUMBER  # Or `--stop-at-return -1e2` would be two flags.
        self._tables: dict[str, str] = {}
        """By setting, the flag that takes its KEY=VALUE pairs."""
        self._read_config = functools.cache(ConfigFile.read)
        if command in OPEN_STORED_CODE:
            self.add_argument(
                "--trust",
                action="store_true",
                help="run the code that a stored file names, even if you have never named it yourself",
            )

    def add_code(self, *names: str) -> None:
        """Flags that say where a stored run's own code is now."""
        for name in names:
            self.add_argument(
                f"--{name}", metavar="file.py:Name", help=f"the {name}, if the run cannot find it"
            )

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def read(self, arguments: Sequence[str], elsewhere: Mapping[str, str] | None = None) -> dict[str, Any]:
        """The flags that were given. `elsewhere` explains flags that exist, but not here."""
        words = [_dashed(word) for word in arguments]
        for flag in self._unknown(words):
            raise ConfigError(self._explain(flag, elsewhere or {}))
        given = self._settled(vars(self.parse_intermixed_args(words)))
        for name in given.keys() & self._tables.keys():
            given[name] = dict(env_argument(pair, self._tables[name]) for pair in given[name])
        given.pop("trust", None)  # `main` has seen to it.
        if secrets := from_variables(dict(pair.partition("=")[::2] for pair in given.pop("env_secrets", ()))):
            trust.remember({"env_args": secrets})
            given["env_args"] = given.get("env_args", {}) | secrets
        return given

    def _settled(self, given: dict[str, Any]) -> dict[str, Any]:
        if "env_flag" in given:  # argparse cannot have a flag share its name with a positional.
            given["env"] = given.pop("env_flag")
        return given | ({"config": self._read_config(given["config"])} if "config" in given else {})

    def _explain(self, flag: str, elsewhere: Mapping[str, str]) -> str:
        switched_on, flags = flag.replace("--no-", "--"), self._option_string_actions
        name, known = spell(switched_on[2:]), {spell(one[2:]) for one in flags}
        explained = elsewhere.get(switched_on)
        hint = translate(name, known, flag_of, only_known=explained is not None)
        if explained and not hint:
            return explained
        return f"There is no flag {flag}{' here' if explained else ''}.{hint or suggest(flag, flags)}"

    def peek(self, arguments: Sequence[str]) -> dict[str, Any]:
        """A look at the flags, to find the algorithm, which says what the others are. Nothing is checked."""
        parser = Parser("", "", parents=[self], add_help=False)
        parser.prog = self.prog
        parser.add_settings("", RunConfig, None)
        for kind in BUILT_IN.values():
            parser.add_settings("", kind, None)
        return self._settled(parser.skim(arguments))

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

    def add_run_settings(self, names: Collection[str], title: str = "settings") -> None:
        self.add_settings(title, RunConfig, None, skip=RunConfig.model_fields.keys() - names)

    def add_settings(
        self, title: str, kind: type[Settings], defaults: Mapping[str, Any] | None, skip: Collection[str] = ()
    ) -> None:
        """With `defaults` None, the help shows no defaults."""
        group = self.add_argument_group(title)
        for name, field in kind.model_fields.items():
            if name in skip:
                continue
            default = None if defaults is None else defaults.get(name, field.default)
            text = (field.description or "").replace("%", "%%")
            text += "" if default in (None, (), {}) else f" Default: {show(default)}."
            flags, options = [flag_of(name)], _shape_of(name, field)
            # A user's algorithm may have a setting such as `wrapper`, which keeps its flag.
            if options.get("action") == "append" and flags[0][:-1] not in self._option_string_actions:
                flags = list(dict.fromkeys([flags[0].removesuffix("s"), *flags]))
            group.add_argument(*flags, dest=name, help=text, **options)
            if kind is RunConfig:
                self._add_companion(group, name, flags[0], options.get("action") == "append")

    def _add_companion(self, group: Any, name: str, flag: str, is_repeated: bool) -> None:
        """The second flag that some settings of a run have."""
        if name in ARGUMENT_TABLES:
            self._tables[name] = flag
        elif is_repeated or name == "preset":
            off = [] if is_repeated else "off"
            group.add_argument(
                flag_of(f"no_{name}"), dest=name, action="store_const", const=off, help="Do without."
            )
        if name == "env_args":
            text = "An argument for the env from an environment variable, whose name alone is stored."
            group.add_argument(
                "--env-secret", dest="env_secrets", action="append", metavar="KEY=VARIABLE", help=text
            )


def _shape_of(name: str, field: FieldInfo) -> dict[str, Any]:
    """How the setting's flag takes its value, as options of `add_argument`."""
    items = next((mark for mark in field.metadata if isinstance(mark, Items)), None)
    if items and items.is_repeated:
        return {"action": "append", "metavar": items.metavar}
    if field.annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction}
    for kind in (field.annotation, *typing.get_args(field.annotation)[:1]):  # It may be optional.
        if typing.get_origin(kind) is Literal:
            return {"metavar": "|".join(map(str, typing.get_args(kind)))}
    if items or typing.get_origin(field.annotation) in (tuple, list):
        return {"nargs": "*", "metavar": items.metavar if items else "N"}
    return {"metavar": name.rpartition("_")[2].upper()}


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


def env_argument(pair: str, flag: str) -> tuple[str, Any]:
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
