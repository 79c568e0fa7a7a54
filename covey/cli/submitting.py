"""`covey submit`. What can be found wrong with the command here is found before anything is uploaded."""

import contextlib
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.cli import COMMANDS, sealed, training
from covey.cli.experiments import read_sweep_flags
from covey.cli.flags import Parser
from covey.cluster.hosting.connect import preflight
from covey.cluster.hosting.submission.credentials import variables_in
from covey.cluster.hosting.submission.upload import choose
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.planning.training import plan
from covey.cluster.studies.trials import plan_sweep
from covey.common import references
from covey.common.errors import ConfigError, suggest
from covey.common.secrets import keep_secret, scrubbed
from covey.common.settings.config_file import ARGUMENT_TABLES

JOBS_FOLDER = "~/covey-jobs"
_MAKE_RUNS = ("train", "sweep", "fit")
_EXAMPLE = "covey submit --address http://head:8265 -- train ppo CartPole-v1"
_FILE_IN_WORD = re.compile(r"((?:[\w-]+=)*)(.*?)((?<=\.py):[^/(]+(?:\(.*)?)?", re.DOTALL)
"""As in `--network=net.py:Net`: what leads up to a path, the path, and a name in that file."""
_TAKE_FOLDERS = ("--env-arg", "--eval-env-arg", "--prefill", "--demos", "fit")
"""Only after these does a word name a folder to upload. Elsewhere a folder is an output, or a coincidence."""


def _parser() -> Parser:
    parser = Parser(
        "submit",
        "Run a covey command on a Ray cluster, as a job. Ctrl-C leaves the job running.",
        usage="covey submit --address URL [flags] -- COMMAND ...",
    )
    parser.add_argument("--address", metavar="URL", help="the head's dashboard, as in http://head:8265")
    parser.add_argument(
        "--working-dir", metavar="DIR", help="what is uploaded, and where the command runs; default: ."
    )
    parser.add_argument(
        "--include",
        action="append",
        metavar="PATH",
        help="upload this file or folder, though it would be left out; once for each",
    )
    parser.add_argument("--no-wait", action="store_true", help="print the job's name, and do not follow it")
    parser.add_argument("--no-ship-covey", action="store_true", help="use the covey of the cluster's image")
    parser.add_argument("--no-check", action="store_true", help="do not try the settings and env here first")
    return parser


def run_submit(arguments: Sequence[str]) -> int:
    words = list(arguments)
    if "--" not in words and not training.asks_for_help(words):
        raise ConfigError(f"Put the command after `--`, as in `{_EXAMPLE}`.")
    end = words.index("--") if "--" in words else len(words)
    given, command = _parser().read(words[:end]), words[end + 1 :]
    sealed.hide(command)
    address, root = _url(given.get("address")), Path(given.get("working_dir", ".")).expanduser().resolve()
    if not root.is_dir():
        raise ConfigError(f"There is no folder {root}. Give another --working-dir.")
    command = command[1:] if command[:1] == ["covey"] else command
    _require_submittable(command)
    with contextlib.chdir(root):
        settings = {} if "no_check" in given else _checked(command)
        stated = _stated(command)
        variables = _secret_variables(command, stated)
        command, named = _localized(command, settings, root)
        upload = choose(root, named, [_included(place, root) for place in given.get("include", ())])
    if upload.left_out:
        _say("These are not uploaded. If the job needs one, add --include PATH before `--`.")
        _say("\n".join(f"  {name} ({why})" for name, why in sorted(upload.left_out.items())))

    from covey.cluster.hosting.submission.client import new_job_name, submit

    name, folder = new_job_name(), str(stated.get("dir") or "")
    is_unknown = "config" in stated and not folder  # A config file that only the cluster has may give one.
    if command[0] in _MAKE_RUNS and _is_relative(folder) and not is_unknown:
        command += ["--dir", os.path.normpath(f"{JOBS_FOLDER}/{name}/{folder}")]
        _say(f"Ray deletes a job's working directory, so the run goes to {command[-1]} on the head.")
    with tempfile.NamedTemporaryFile() as file:
        shown = sealed.hide(command)
        words, job_variables = ["covey", *command], {}
        if variables or shown != command:
            content, pad = sealed.seal(command, variables)
            Path(file.name).write_bytes(content)
            upload.files[sealed.FILE] = Path(file.name)
            words, job_variables = [sealed.__name__, *shown], {sealed.PAD: pad}
        job = submit(address, name, words, job_variables, root, upload.files, "no_ship_covey" not in given)
    try:
        _say(f"Submitted {job.name}.\n{job.commands}")
        if "no_wait" in given:
            print(job.name)
            return 0
        return job.follow(lambda text: print(scrubbed(text), end="", flush=True))
    except KeyboardInterrupt:
        _say(f"\nThe job goes on. Stopping it leaves a checkpoint.\n{job.commands}")
        return 128 + signal.SIGINT


def _say(text: str) -> None:
    print(scrubbed(text), file=sys.stderr, flush=True)


def _included(place: str, root: Path) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(place)))
    if not (path.is_relative_to(root) and path.exists()):
        raise ConfigError(f"--include {place} names nothing in {root}. Copy it there, or link to it.")
    return path


def _url(address: str | None) -> str:
    if not address:
        raise ConfigError(f"Name the cluster, as in `{_EXAMPLE}`.")
    url = (address if "://" in address else f"http://{address}").rstrip("/")
    if address == "auto" or not re.fullmatch(r"https?://[^@?#\s]+", url):  # It may hold a secret: no echo.
        raise ConfigError(
            "--address takes the plain URL of the head's dashboard, as in http://head:8265. A token goes in "
            "RAY_AUTH_TOKEN."
        )
    return url


def _require_submittable(command: Sequence[str]) -> None:
    known = [name for name in COMMANDS if name != "submit"]
    if not command:
        raise ConfigError(f"Name a command after `--`, as in `{_EXAMPLE}`.")
    if command[0] not in known:
        raise ConfigError(f"There is no command '{command[0]}' to submit.{suggest(command[0], known)}")
    token = os.environ.get("RAY_AUTH_TOKEN", "").strip()
    if len(token) >= 16 and any(token in word for word in command):
        raise ConfigError("The command holds the token of the cluster, which a job has anyway. Leave it out.")
    if any(word.partition("=")[0] == "--address" for word in command):
        raise ConfigError("A job runs on the cluster that it is submitted to. Put --address before `--`.")


def _stated(command: Sequence[str]) -> dict[str, Any]:
    """The unchecked settings of the command's config file, with `--dir` if the command gives one."""
    if command[0] not in _MAKE_RUNS:
        return {}
    parser = Parser(command[0], "")
    for flag in ("--config", "--dir"):
        parser.add_argument(flag)
    given = {name: value for name, value in parser.skim(command[1:]).items() if name in ("config", "dir")}
    if not os.path.isfile(os.path.expanduser(given.get("config", ""))):
        return given
    return training.with_config(given)


def _secret_variables(command: Sequence[str], settings: dict[str, Any]) -> dict[str, str]:
    """The variables that hold the command's or the settings' secrets, if they are set on this machine."""
    names = [
        *(sealed.variable_named(command, place) for place in range(len(command))),
        *variables_in(settings),
    ]
    variables = {name: os.environ[name] for name in names if name and os.environ.get(name)}
    keep_secret("a variable", list(variables.values()))
    return variables


def _is_relative(location: str) -> bool:
    return "://" not in location and not location.startswith(("/", "~"))


def _checked(command: Sequence[str]) -> dict[str, Any]:
    """The settings of a command that trains, as far as they can be known here."""
    name, *arguments = command
    if name in ("resume", "verify"):
        given = training.resume_parser().peek(arguments)
        if _is_relative(given.get("run", "")):
            raise ConfigError(
                "Runs are not uploaded. Name the run as the cluster sees it: by a URI, or an absolute path."
            )
        return _each_checked(given)
    if name == "sweep" and "--resume" not in arguments:  # A saved sweep has the other settings.
        settings = training.with_config(read_sweep_flags(arguments))
        with _explaining_checks():
            plan_sweep({key: settings[key] for key in settings.keys() - {"resume"}}, is_sent=True)
        return settings
    if name != "train":
        return {}
    settings = training.with_config(training.train_parser().peek(arguments))
    opponents = RunConfig.checked_alone({name: settings.get(name) for name in references.OPPONENT_SETTINGS})
    sources = [("init_from", str(settings.get("init_from", "")))] + [
        (name, source)
        for name in references.OPPONENT_SETTINGS
        for source in references.opponents_in(getattr(opponents, name))
        if source not in ("random", "self") and not references.is_reference(source)
    ]
    for setting, source in sources:
        if source and _is_relative(source) and not os.path.isfile(source):
            raise ConfigError(
                f"{source} is no file here, and runs are not uploaded. Give {setting} a policy file, "
                "or name the run as the cluster sees it."
            )
    if settings.get("init_from") or (settings.get("resume") and "algorithm" not in settings):
        return _each_checked(settings)  # The other settings come from a saved run.
    if settings.get("single_instance"):  # It is not for this machine to join.
        return _each_checked(settings)
    with _explaining_checks():
        given = training.read_flags(
            training.train_parser(), arguments, settings.get("algorithm"), is_new=True
        )
        settings = training.with_config(given)
        preflight(plan({key: settings[key] for key in settings.keys() - {"resume"}}), is_sent=True)
    return settings


@contextlib.contextmanager
def _explaining_checks() -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError) as error:
        _say(f"Warning: The command cannot be tried here, and goes to the cluster unchecked: {error}.")
    except ConfigError as error:
        raise ConfigError(
            f"{error}\nNothing was submitted. If only this machine lacks it, add --no-check."
        ) from None


def _each_checked(given: dict[str, Any]) -> dict[str, Any]:
    names = given.keys() & RunConfig.model_fields.keys() - {*ARGUMENT_TABLES}  # Those are not parsed yet.
    RunConfig.checked_alone({key: given[key] for key in names})
    return given


def _localized(
    command: Sequence[str], settings: Mapping[str, Any], root: Path
) -> tuple[list[str], set[Path]]:
    """The command with its paths made relative to `root`, and the files and folders that it names."""
    named: set[Path] = set()

    def localize(word: str, may_be_folder: bool = False) -> str:
        match = _FILE_IN_WORD.fullmatch(word)
        assert match is not None
        lead, place, name = match.groups("")
        path = Path(os.path.abspath(os.path.expanduser(place)))
        if may_be_folder and place and os.path.isdir(path) and root in path.parents:
            named.add(path)
        if not os.path.isfile(path):
            return word
        path = path if path.is_relative_to(root) else path.resolve()
        if path.is_relative_to(root):
            named.add(path)
            return f"{lead}{path.relative_to(root)}{name}"
        if _is_relative(place):
            raise ConfigError(
                f"{place} lies outside {root}, which is all that is uploaded. Use --working-dir."
            )
        _say(f"Warning: {place} lies outside {root}, and is not uploaded. The cluster needs it at that path.")
        return word

    localized, flag = [command[0]], command[0]
    for word in command[1:]:
        flag = word.partition("=")[0] if word.startswith("--") else flag
        localized.append(localize(word, flag in _TAKE_FOLDERS))
    for place in references.places_in(settings):  # Those of a config file.
        if place.endswith(".py") and not any(f"{place}:" in word for word in command):
            localize(place)
    return localized, named
