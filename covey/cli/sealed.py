"""A job's command with its secrets. `python -m covey.cli.sealed` runs it on the cluster.

Ray lists and logs a job's entrypoint and variables, and leaves its upload on the nodes' disks. So the
command is uploaded under a one-time pad, and the pad goes in a variable. Neither tells anything alone.
"""

import json
import os
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from covey.cli import console
from covey.common.secrets import HIDDEN, is_secret, keep_secret, redacted, secrets_in
from covey.common.settings import spell

FILE = Path(".covey-sealed")
PAD = "COVEY_PAD"
_PAIR = re.compile(r"((?:--[\w-]+=)?)([^=]*)=(.*)", re.DOTALL)


def hide(command: Sequence[str]) -> list[str]:
    """The command as it may be shown. From now on, this process hides its secrets in all that it prints."""
    shown = []
    for place, word in enumerate(command):
        pair = _PAIR.fullmatch(word)
        variable = variable_named(command, place)
        if variable and variable in os.environ:
            shown.append(word)
        # After --env-secret, the shell may have put the secret in the place of its variable's name.
        elif pair and (variable or is_secret(pair[2], pair[3])):
            keep_secret(f"word {place}", [] if variable else [pair[3]])
            shown.append(f"{pair[1]}{pair[2]}={HIDDEN}")
        else:
            keep_secret(f"word {place}", secrets_in(word))
            shown.append(redacted(word))
    return shown


def variable_named(command: Sequence[str], place: int) -> str | None:
    """The variable that the word at `place` names, if that word is the value of --env-secret."""
    pair = _PAIR.fullmatch(command[place])
    return pair[3] if pair and spell(pair[1][:-1] or command[place - 1]) == "__env_secret" else None


def seal(command: Sequence[str], variables: Mapping[str, str]) -> tuple[bytes, str]:
    """The content of `FILE`, and the value of `PAD`."""
    plain = json.dumps([command, variables]).encode()
    pad = secrets.token_bytes(len(plain))
    return _xor(plain, pad), pad.hex()


def _xor(data: bytes, pad: bytes) -> bytes:
    return bytes(one ^ other for one, other in zip(data, pad, strict=True))


if __name__ == "__main__":  # Its own arguments are only for those who list the jobs.
    sys.argv[1:], _variables = json.loads(_xor(FILE.read_bytes(), bytes.fromhex(os.environ[PAD])))
    os.environ.update(_variables)
    hide(sys.argv[1:])
    raise SystemExit(console())
