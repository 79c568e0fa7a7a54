"""Telling secrets from other values, and keeping them out of whatever covey writes or shows."""

import logging
import re
import traceback
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "<secret>"
"""What is stored and shown in a secret's place."""
SHORTEST = 4
"""A shorter text turns up by chance, so it is hidden only where its name gives it away."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(r"(.*_)?(\w*passw(or)?d|passphrase|pwd|pass|api_?key)s?")
_CREDENTIAL = re.compile(
    r"(.*_)?(\w*secret|\w*token|credentials?|auth|authorization|cookies?|sig|signature|webhook(_url)?"
    r"|(access|account|auth|client|encryption|licen[cs]e|private|secret|signing|ssh|subscription)_?key)"
)
_NO_CREDENTIAL = re.compile(
    r"(.*_)?((pad|padding|bos|eos|eot|unk|sep|cls|mask|start|end|stop)_token"
    r"|(allow|can|first|second|single|multi|forward|backward|low|high|band|per|to)_pass)"
)
_KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.:-]{20,}")

_IN_TEXT = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        # An S3 secret can hold slashes. Anywhere else, a slash after HOST:PORT begins the path.
        r"(?:(?i:s3)://[^/\s:@?]*:|://[^/\s:?]*:(?!\d+[/?]))(?P<secret>[^\s@]+(?:@[^\s@/?]*)*)@",
        r"://(?P<secret>[^/\s:@?]{20,})@",
        r"\b(?:Bearer|Basic) (?P<secret>(?=\S*[\d=])[\w+/=.~-]{8,})",
        r"(?<![\w/.-])(?P<secret>(?:sk-|sk_live_|gh[opsu]_|github_pat_|glpat-|hf_|xox[abp]-|AIza)"
        r"(?=[\w-]*[A-Z\d])[\w-]{20,})(?![\w/])",
        r"\b(?P<secret>eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)",
        r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----.*PRIVATE KEY-----)",
    )
]
_ASSIGNED = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)(?:\s*=|['"]\s*:)\s*(?=(?P<quote>['"])?"""
    r"""(?P<secret>(?(quote).*?(?=(?P=quote))|[^\s&;,'"(){}\[\]]+)))"""
)
"""As in a URI's query, a connection string, JSON, or a wrapper's arguments."""

_known: dict[str, str] = {}
"""The secrets that this process has met, each with a label that says where. The newest comes last."""


def is_secret(name: str, value: Any) -> bool:
    """Whether all of `value` is one. The end of its name tells: `max_tokens` and `key_position` are none."""
    words = "_".join(_WORD.findall(name[-80:])).lower()
    if _NO_CREDENTIAL.fullmatch(words) or isinstance(value, bool):
        return False
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, int):  # A flag's digits come as a number.
        return bool(_PASSWORD.fullmatch(words)) and len(str(value)) >= SHORTEST
    if not isinstance(value, str) or value in ("", "None", "True", "False"):
        return False
    if _PASSWORD.fullmatch(words):
        return True
    if _CREDENTIAL.fullmatch(words):
        return len(value) >= SHORTEST
    return words.endswith("key") and bool(_KEY_LIKE.fullmatch(value))


def redacted(value: Any, name: str = "") -> Any:
    """With `HIDDEN` for each secret in it, at any depth, and also within a text such as a URI."""
    return _replaced(value, name, lambda secret: HIDDEN)


def secrets_in(value: Any, name: str = "") -> list[str]:
    found: list[str] = []

    def note(secret: str) -> str:
        found.append(secret)
        return HIDDEN

    _replaced(value, name, note)
    return [secret for secret in found if secret != HIDDEN]


def is_redacted(value: Any) -> bool:
    return _any_text(value, lambda text: HIDDEN in text)


def _replaced(value: Any, name: str, change: Callable[[str], str]) -> Any:
    if type(value) is dict:
        return {key: _replaced(item, str(key), change) for key, item in value.items()}
    if type(value) in (list, tuple):
        login = len(value) == 2 and name.lower().endswith(("auth", "credentials", "login"))
        names = ("", "password") if login else [name] * len(value)
        return type(value)(_replaced(item, own, change) for item, own in zip(value, names, strict=True))
    if is_secret(name, value):
        return change(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
    return _replaced_in_text(value, change) if isinstance(value, str) else value


def _replaced_in_text(text: str, change: Callable[[str], str]) -> str:
    matches = [match for pattern in _IN_TEXT for match in pattern.finditer(text)]
    matches += [match for match in _ASSIGNED.finditer(text) if is_secret(match["name"], match["secret"])]
    pieces, done = [], 0
    for start, end in sorted((match.span("secret") for match in matches), key=lambda at: (at[0], -at[1])):
        if start >= done:
            pieces += [text[done:start], change(text[start:end])]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def keep_secret(label: str, secrets: list[str]) -> None:
    """From now on, this process hides them wherever they turn up."""
    forms = dict.fromkeys(form for secret in secrets for form in (secret, unquote(secret)))
    for number, form in enumerate(forms):
        if len(form) >= SHORTEST:
            _known.pop(form, None)
            _known[form] = f"{label}#{number}"
            logging.getLogger("covey").addFilter(_scrub_record)


def holds_secret(value: Any) -> bool:
    """Whether a known secret stands in it, or in its lists, tuples and dicts."""
    return bool(_known) and _any_text(value, lambda text: any(secret in text for secret in _known))


def _any_text(value: Any, test: Callable[[str], bool], depth: int = 6) -> bool:
    if type(value) in (dict, list, tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return depth > 0 and any(_any_text(item, test, depth - 1) for item in items)
    if type(value) is bytes:
        return test(value.decode(errors="surrogateescape"))
    return type(value) is str and test(value)


def _pieces(text: str) -> list[str]:
    """Plain text and known secrets, by turns."""
    longest_first = sorted(_known, key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if _known else [text]


def scrubbed(text: str) -> str:
    """Without the known secrets, which an env may have put into an error or an info."""
    return HIDDEN.join(_pieces(text)[::2])


def concealed(text: str) -> list[str]:
    """Plain text and the labels of secrets, by turns. `revealed` undoes it, in any process that has them."""
    return [_known[piece] if place % 2 else piece for place, piece in enumerate(_pieces(text))]


def revealed(pieces: list[str]) -> str:
    secrets = {label: secret for secret, label in _known.items()}
    return "".join(secrets.get(piece, HIDDEN) if place % 2 else piece for place, piece in enumerate(pieces))


def _scrub_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrubbed(record.getMessage()), ()
    if record.exc_info and record.exc_info[1]:
        record.exc_text = scrubbed("".join(traceback.format_exception(record.exc_info[1])).rstrip())
        record.exc_info = None
    return True
