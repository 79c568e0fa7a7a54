"""The `covey` command. This file imports nothing heavy, so that `covey --help` answers at once."""

import importlib
import signal
import sys
import traceback
from collections.abc import Sequence

from covey.common.errors import ConfigError, CoveyError, suggest

COMMANDS = {
    "train": ("training", "train an agent: covey train ppo CartPole-v1"),
    "resume": ("training", "continue a run from its newest checkpoint"),
    "status": ("inspecting", "show where a run stands"),
    "eval": ("policies", "play greedy episodes with a run's policy"),
    "check": ("inspecting", "try an environment in seconds, without Ray"),
    "export": ("policies", "write a run's policy as ONNX or safetensors"),
    "record": ("policies", "write a policy's episodes to Parquet"),
    "fit": ("fitting", "learn from recorded episodes, with no live environment"),
    "submit": ("submitting", "run a command on a Ray cluster, as a job"),
}
"""Each command's module, and its summary."""

_HELP = "\n".join(
    [
        "usage: covey COMMAND ...",
        "",
        "Exact, fast actor-learner reinforcement learning on Ray.",
        "",
        "commands:",
        *(f"  {name:8}{summary}" for name, (_, summary) in COMMANDS.items()),
        "",
        "`covey COMMAND --help` lists a command's flags, and `covey --version` gives the version.",
    ]
)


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
        return int(getattr(module, f"run_{command}")(arguments))
    except CoveyError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception:
        traceback.print_exc()
        return 1
