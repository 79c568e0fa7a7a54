"""`covey train`, `resume` and `verify`. Their flags depend on the algorithm, so that is found first."""

from collections.abc import Mapping, Sequence
from typing import Any

from covey import api
from covey.cli import main
from covey.cli.flags import Parser, flag_of
from covey.cluster.planning.merging import given_settings, with_inherited
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.rundir.reading import is_run, open_run, read_run_config
from covey.cluster.rundir.storage import open_storage
from covey.cluster.studies.folder import is_sweep
from covey.common.errors import ConfigError
from covey.learners.algorithm import Algorithm
from covey.learners.registry import BUILT_IN, find_algorithm

ENV_HELP = "a Gymnasium id, module:Id, module:Class or file.py:Class"


def algorithm_parser(command: str, description: str, usage: str) -> Parser:
    """For a command that takes an algorithm and its settings."""
    parser = Parser(
        command,
        f"{description} `covey {command} ALGORITHM --help` adds that algorithm's flags.",
        usage=f"covey {command} ALGORITHM {usage} [flags]\n       covey {command} --config FILE [flags]",
    )
    parser.add_argument(
        "algorithm", nargs="?", metavar="ALGORITHM", help=f"{', '.join(BUILT_IN)}, or file.py:Name"
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags win over it")
    return parser


def train_parser(command: str = "train", description: str = "Train an agent.", usage: str = "ENV") -> Parser:
    parser = algorithm_parser(command, description, usage)
    parser.add_argument("env", nargs="?", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--env", dest="env_flag", metavar="ENV", help="the env, if no ALGORITHM is before it")
    parser.add_argument("--resume", action="store_true", help="continue what is in --dir, if anything is")
    return parser


def resume_parser() -> Parser:
    parser = Parser(
        "resume",
        "Continue a run. Flags win over its settings. `covey resume RUN --help` adds its algorithm's flags.",
        usage="covey resume RUN [flags]",
    )
    parser.add_argument("run", nargs="?", metavar="RUN", help="the run's directory, or a sweep's")
    parser.add_argument(
        "--from", dest="from_step", metavar="STEP", help="a checkpoint's step; later ones are moved aside"
    )
    parser.add_code("env", "algorithm")
    return parser


def asks_for_help(arguments: Sequence[str]) -> bool:
    return "-h" in arguments or "--help" in arguments


def with_config(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags, over the settings of their --config file."""
    rest = {name: value for name, value in flags.items() if name != "config"}
    return given_settings(None, None, flags.get("config"), **rest)


def _flags_of_others(kind: type[Algorithm]) -> dict[str, str]:
    """What to say to each flag of a built-in algorithm, if `kind` lacks it."""
    owners: dict[str, list[str]] = {}
    for other in BUILT_IN.values():
        for name in other.model_fields:
            owners.setdefault(flag_of(name), []).append(other.__name__)
    return {
        flag: f"{flag} is a setting of {' and '.join(names)}, not of {kind.__name__}. Leave it out."
        for flag, names in owners.items()
    }


def read_flags(parser: Parser, arguments: Sequence[str], algorithm: Any, is_new: bool) -> dict[str, Any]:
    kind: type[Algorithm] | None = None if algorithm is None else find_algorithm(algorithm)
    if kind is None and not asks_for_help(arguments):
        raise ConfigError(
            f"{'Name an algorithm and an env' if is_new else 'Name a run'}. See `{parser.prog} --help`."
        )
    if kind:
        parser.add_settings(f"{kind.__name__} settings", kind, {} if is_new else None)
    defaults = dict(kind.run_defaults) if kind else dict.fromkeys(BUILT_IN["ppo"].run_defaults)
    skipped = {*(kind.model_fields if kind else ()), *(() if is_new else ("dir",))}
    parser.add_settings("run settings", RunConfig, defaults if is_new else None, skip=skipped)
    return parser.read(arguments, _flags_of_others(kind) if kind else {})


def run_train(arguments: Sequence[str]) -> int:
    parser = train_parser()
    first = parser.peek(arguments)
    settings = with_config(first)
    progress = settings.get("progress", True)  # Quiet is asked of a command, not of a run.
    if "algorithm" not in settings:
        storage = open_storage(settings["dir"]) if settings.get("resume") and "dir" in settings else None
        settings = with_inherited(settings, read_run_config(storage) if storage and is_run(storage) else None)
    if "algorithm" not in settings and "config" in first:
        api.train(config=first["config"])  # It raises, and names a misspelt key.
    api.train(
        **{"progress": progress} | read_flags(parser, arguments, settings.get("algorithm"), is_new=True)
    )
    return 0


def run_resume(arguments: Sequence[str]) -> int:
    parser = resume_parser()
    first = parser.peek(arguments)
    if "run" in first and is_sweep(open_storage(first["run"])):
        rest = list(arguments)
        rest.remove(first["run"])
        return main(["sweep", *rest, "--resume", f"--dir={first['run']}"])
    saved = read_run_config(open_run(first["run"])) if "run" in first else {}
    algorithm = with_inherited(with_config(first), saved).get("algorithm")
    given = read_flags(parser, arguments, algorithm, is_new=False)
    api.resume(given.pop("run"), **{"progress": True} | given)
    return 0


def run_verify(arguments: Sequence[str]) -> int:
    parser = Parser(
        "verify",
        "Play a run again up to its last checkpoint, and compare every round. It changes nothing in the run. "
        "The exit status is 1 if a round differs.",
    )
    parser.add_argument("run", metavar="RUN", help="the run's directory")
    parser.add_argument(
        "--from",
        dest="from_step",
        metavar="STEP",
        help="a checkpoint's step, or 0 for the start; default: the checkpoint before the last",
    )
    parser.add_code("env", "network", "algorithm", "memory")
    parser.add_run_settings({"env_args", "eval_env_args", "wrappers"}, "what the run could not store")
    parser.add_run_settings({"inline", "address", "device"}, "where it runs; default: as the run did")
    given = parser.read(arguments)
    verification = api.verify(given.pop("run"), **given)
    print(verification)
    return 0 if verification else 1
