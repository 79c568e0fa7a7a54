"""The `covey` command. This file imports nothing heavy, so that `covey --help` answers at once."""

import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import TextIO

from covey.common.errors import ConfigError, CoveyError, suggest
from covey.common.secrets import scrubbed

COMMANDS = {
    "train": ("training", "train an agent: covey train ppo CartPole-v1"),
    "resume": ("training", "continue a run from its newest checkpoint, or a sweep"),
    "sweep": ("experiments", "train many runs side by side, over seeds and settings"),
    "compare": ("experiments", "score groups of runs over their seeds, and plot their curves"),
    "verify": ("training", "play a stretch of a run again, and compare the bits"),
    "status": ("inspecting", "show where a run stands, or list the runs in a folder"),
    "eval": ("policies", "play greedy episodes with a run's policy"),
    "check": ("inspecting", "try an environment in seconds, without Ray"),
    "export": ("policies", "write a run's policy as ONNX or safetensors"),
    "import": ("policies", "make a run from a model of Stable-Baselines3"),
    "record": ("policies", "write a policy's episodes to Parquet"),
    "fit": ("fitting", "learn from recorded episodes, with no live environment"),
    "submit": ("submitting", "run a command on a Ray cluster, as a job"),
}
"""Each command's module, and its summary."""
OPEN_STORED_CODE = ("train", "resume", "sweep", "verify", "eval", "export", "import", "record", "fit")
"""The commands that take --trust."""

_SIGPIPE = 13
"""Windows has no such name."""

_HELP = "\n".join(
    [
        "usage: covey COMMAND ...",
        "",
        "Exact, fast actor-learner reinforcement learning on Ray.",
        "",
        "commands:",
        *(f"  {name:9}{summary}" for name, (_, summary) in COMMANDS.items()),
        "",
        "`covey COMMAND --help` lists a command's flags, and `covey --version` gives the version.",
    ]
)


def console() -> int:
    """The command as a process of its own, whose string hashes it pins: a set's order depends on them."""
    if (
        "PYTHONHASHSEED" not in os.environ
        and os.name == "posix"
        and sys.argv[1:2]
        and sys.argv[1] in COMMANDS
    ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "PYTHONHASHSEED": "0"})
    try:
        status = main()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        return 128 + _SIGPIPE
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 2 for a mistake in the input, 1 for a failure, and 128 + the signal for a stop."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("", "-h", "--help", "help"):
        print(_HELP, file=sys.stdout if command else sys.stderr)
        return 0 if command else 2
    if command == "--version":
        print("covey", importlib.import_module("importlib.metadata").version("covey"))
        return 0
    try:
        if command not in COMMANDS:
            raise ConfigError(
                f"There is no command '{command}'.{suggest(command, COMMANDS)} See `covey --help`."
            )
        module = importlib.import_module(f"covey.cli.{COMMANDS[command][0]}")
        from covey.common.trust import trusting

        # Before the flags are read, since a stored run's algorithm says which there are.
        with trusting(command in OPEN_STORED_CODE and "--trust" in arguments):
            return int(getattr(module, f"run_{command}")(arguments))
    except CoveyError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _is_closed(sys.stdout):
            raise
        print(scrubbed(traceback.format_exc()), end="", file=sys.stderr)
        return 1


def _is_closed(stream: TextIO) -> bool:
    """Whether its reader has gone. An env's own pipe can break too, and that is an error like any."""
    try:
        print(file=stream, flush=True)
    except BrokenPipeError:
        return True
    return False
