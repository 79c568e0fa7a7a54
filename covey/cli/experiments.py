"""`covey sweep` and `covey compare`."""

import json
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from covey import experiments
from covey.cli.flags import Parser, env_argument
from covey.cli.training import asks_for_help, read_flags, train_parser, with_config
from covey.cluster.planning.merging import with_inherited
from covey.cluster.rundir.storage import open_storage
from covey.cluster.studies.folder import is_sweep, read_sweep
from covey.cluster.studies.plot import require_plottable
from covey.cluster.studies.space import SweepConfig, is_range, setting_name
from covey.cluster.studies.trials import declarations
from covey.common.errors import ConfigError

_CLOSERS = {"(": ")", "[": "]", "{": "}", "'": "'", '"': '"'}


def read_sweep_flags(arguments: Sequence[str]) -> dict[str, Any]:
    usage = "ENV --dir DIR [--seeds N ...] [--vary NAME=A,B]"
    parser = train_parser("sweep", "Train many runs on Ray Tune.", usage)
    parser.add_argument(
        "--vary",
        action="append",
        metavar="NAME=VALUES",
        help="once for each: gamma=0.9,0.99 or hidden=[64],[64,64] or env-arg.size=5,8; with --trials "
        "also a range, gamma=0.9..0.99 or learning-rate=1e-5..1e-2:log",
    )
    parser.add_settings("sweep settings", SweepConfig, {}, skip=["vary"])
    first = parser.peek(arguments)
    settings = with_config({name: value for name, value in first.items() if name != "vary"})
    if settings.get("resume") and "dir" in settings and is_sweep(storage := open_storage(settings["dir"])):
        settings = with_inherited(settings, read_sweep(storage))
    varied = {setting_name(pair.partition("=")[0]) for pair in first.get("vary", ())}
    algorithm = None if "algorithm" in varied else with_inherited(settings).get("algorithm")
    vary = _read_vary(first.get("vary", ()), declarations(algorithm))
    if not isinstance(settings.get("vary", {}), dict):
        raise ConfigError("In a config file, vary is a table: [vary], and below it gamma = [0.9, 0.99].")
    listed = (settings.get("vary", {}) | vary).get("algorithm")
    algorithms = listed if listed and isinstance(listed, list) else [algorithm]
    if algorithms == [None] and not asks_for_help(arguments):
        raise ConfigError("Name an algorithm and an env, or a sweep to resume. See `covey sweep --help`.")
    given = read_flags(parser, arguments, algorithms[0], is_new=True)
    if "algorithm" in vary and "algorithm" in given and "env" not in given:
        given["env"] = given.pop("algorithm")  # As in `covey sweep CartPole-v1 --vary algorithm=dqn,ppo`.
    return given | ({"vary": vary} if vary else {})


def run_sweep(arguments: Sequence[str]) -> int:
    return 1 if experiments.sweep(**read_sweep_flags(arguments)).failed else 0


def _read_vary(pairs: Sequence[str], types: Mapping[str, Any]) -> dict[str, Any]:
    vary: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.strip():
            raise ConfigError(f"--vary takes NAME=VALUES, as in --vary gamma=0.9,0.99, not '{pair}'.")
        setting, dot, key = setting_name(name).partition(".")
        setting += "s" if setting not in types and f"{setting}s" in types else ""  # As in --env-arg.
        if (name := setting + dot + key) in vary:
            raise ConfigError(f"{name} is varied twice. Give all its values at once.")
        if is_range(text):
            vary[name] = text
        elif "" in (words := _split(text)):
            raise ConfigError(
                f"--vary {pair} has an empty value. Write the values with no spaces between them."
            )
        else:
            vary[name] = [
                env_argument(f"{key}={word}", "--vary")[1] if key else _value(word, types.get(name))
                for word in words
            ]
    return vary


def _value(word: str, kind: Any) -> Any:
    """As its flag would give it. The setting checks it."""
    if typing.get_origin(kind) in (tuple, list):
        is_list = word.startswith("[") and word.endswith("]")
        return [item.strip("'\"") for item in _split(word[1:-1]) if item] if is_list else [word]
    return None if word.lower() == "none" and type(None) in typing.get_args(kind) else word


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    words, expected = [""], list[str]()
    for letter in text:
        if expected and letter == expected[-1]:
            expected.pop()
        elif letter in _CLOSERS and not (expected and expected[-1] in "'\""):
            expected.append(_CLOSERS[letter])
        if letter == "," and not expected:
            words.append("")
        else:
            words[-1] += letter
    if expected:
        raise ConfigError(f"In --vary, a {expected[-1]} is missing from {text}.")
    return [word.strip() for word in words]


def run_compare(arguments: Sequence[str]) -> int:
    parser = Parser(
        "compare", "Group runs by the settings in which they differ, and score each over its seeds."
    )
    parser.add_argument("dirs", nargs="+", metavar="DIR", help="a run, or a folder that holds runs")
    parser.add_argument("--metric", metavar="TAG", help="a TensorBoard tag; default: eval/episodic_return")
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the curves into a .png, .pdf or .svg file")
    parser.add_argument("--x", choices=["steps", "time"], help="what they are drawn against; default: steps")
    given = parser.read(arguments)
    if "plot" in given:
        require_plottable(given["plot"])
    elif "x" in given:
        raise ConfigError("--x has no effect without --plot. Leave it out.")
    comparison = experiments.compare(*given["dirs"], metric=given.get("metric"))
    print(json.dumps(comparison.to_json(), indent=2, default=str) if "json" in given else comparison)
    if "plot" in given:
        comparison.plot(given["plot"], given.get("x", "steps"))
    return 0
