"""Telling secrets from other values, and keeping them out of whatever covey writes or shows."""

import base64
import dataclasses
import functools
import logging
import re
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType, ModuleType
from typing import Any
from urllib.parse import unquote

HIDDEN = "<secret>"
"""What is stored and shown in a secret's place."""
SHORTEST = 4
"""A shorter text turns up by chance, so it is hidden only where its name gives it away."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_STAGE = re.compile(r"(_(prod|production|dev|test|staging|live|old|new|backup|v))+$")
_PASSWORD = (
    r"(.*_)?(\w*passw(or)?d|passphrase|pwd|api_?key"
    r"|(db|database|\w*sql|pg|redis|mongo|user|admin|root|login|auth|proxy|ftp|ssh|smtp|e?mail)_pass)s?|pass"
)
_CREDENTIAL = (
    r"(.*_)?(\w*secret|credential|authorization|cookie|webhook(_url)?"
    r"|(access|api|auth|bearer|bot|github|gitlab|hf|hub|oauth|refresh|sas|security|session|slack)_?token"
    r"|(access|account|auth|client|encryption|licen[cs]e|private|secret|signing|ssh|subscription)_?key)s?"
    r"|token|sig|(x_.*_)?signature"
)
_HARMLESS = re.compile(
    r"(.*_)?((pad|padding|bos|eos|eot|unk|sep|cls|mask|start|end|stop|special)_tokens?|file|path|dir"
    r"|(obs|observation|state|action|reward|info|goal|data|dataset|cache|sort|group)_keys?)"
    r"|user(_?name)?|host|type|region"
)
_CONNECTION = re.compile(r"(.*_)?(dsn|db|database|conn|connect|connection|login|oracle)(_.*)?")
_PLAIN_PIECE = re.compile(r"([a-z]{1,16}|[A-Z]{1,16})?([A-Z][a-z]{2,15})*\d{0,2}|\d{1,8}[a-z]?|\d+(x\d+)+")


def _is_plain(text: str) -> bool:
    """Whether it is made of words and numbers, as "red_piece", "player1" and "20x20-maze" are."""
    return all(map(_PLAIN_PIECE.fullmatch, re.findall(r"[A-Za-z\d]+", text)))


def _looks_random(text: str) -> bool:
    pieces = re.findall(r"[A-Za-z\d]{16,}|[\da-f]{8}-[\da-f-]{27}", text)
    return " " not in text and any(re.search(r"\d", piece) and not _is_plain(piece) for piece in pieces)


def _is_login(text: str) -> bool:
    """Whether it is USER:PASSWORD in Base64, as HTTP's Basic scheme has it."""
    with suppress(ValueError):
        return b":" in (login := base64.b64decode(text, validate=True)) and login.decode().isprintable()
    return False


_BY_NAME: list[tuple[str, Callable[[str], Any]]] = [
    (_PASSWORD, bool),
    (_CREDENTIAL, lambda text: len(text) >= SHORTEST),
    # These names have harmless uses too, so the value has to tell.
    (r".*_pass", lambda text: re.search(r"[A-Za-z]", text) and re.search(r"[^A-Za-z_ -]", text)),
    (r"(.*_)?(\w*tokens?|auth|sig|signature|(password|api_?key)_.*)", lambda text: not _is_plain(text)),
    (r".*keys?", _looks_random),
]
"""A name's words, and what a value of that name has to be like to be a secret."""

_BY_FORM: list[tuple[str, Callable[[str], Any]]] = [
    # An S3 secret can hold slashes. Anywhere else, a slash after HOST:PORT begins the path.
    (r"(?:(?i:s3)://[^/\s:@?]*:|://[^/\s:?]*:(?!\d+[/?]))(?P<secret>[^\s@]{1,4096}+(?:@[^\s@/?]*)*)@", bool),
    # With both an @ and a slash in the password, only the host's dot or port would tell where it ends.
    (r"://[^/\s:?]*:(?P<secret>[^\s@/]{1,99}@(?!localhost)[^\s@/.:]*/[^\s]{0,99})@[\w-]", bool),
    (r"://(?!localhost)[\w-]+:(?P<secret>\d+/[^\s@/?]+)@", bool),
    (r"://(?P<secret>[^/\s:@?]{8,})@", lambda text: len(text) >= 20 or not _is_plain(text)),
    (r"(?<![\w/:.-])[\w.-]+:(?!//)(?P<secret>\S{1,99})@(?:(?:tcp\d?|unix)\(|/)", bool),  # Go's MySQL driver.
    (r"jdbc:oracle:\w+:\w+/(?P<secret>\S+)@", bool),
    (r"\b(?i:bearer) (?P<secret>[\w+/=.~-]{8,})", lambda text: re.search(r"[\d=]|[^\W_]{17}", text)),
    (r"""(?:^|['"])(?i:token) (?P<secret>[\w+/=.~-]{8,})(?=$|['"])""", lambda text: not _is_plain(text)),
    (r"\b(?i:basic) (?P<secret>[\w+/=]{8,})", _is_login),
    (
        r"(?<![\w/.-])(?P<secret>(?:sk-|sk_live_|gh[opsu]_|github_pat_|glpat-|hf_|xox[abp]-|AIza)"
        r"(?=[\w-]*[A-Z\d])[\w-]{20,})(?![\w/])",
        bool,
    ),
    (r"\b(?P<secret>eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)", bool),
    (r"(?s)(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----.*PRIVATE KEY-----)", bool),
]
"""What gives a secret away within any text, and what the part that it finds has to be like."""

_NAMED_IN_TEXT = (
    # As in a URI's query, a connection string, JSON, or a wrapper's arguments.
    r"""(?s)(?<![\w-])(?P<name>[\w-]+)(?:\s*=|['"]\s*:)\s*(?=(?:b?(?P<quote>['"])|(?P<bracket>[{\[]))?"""
    r"""(?P<secret>(?(quote).*?(?=(?P=quote))|(?(bracket)(?:}}|[^}\]])+|[^\s&;,'"(){}\[\]]+))))""",
    # A header, and a flag of a command.
    r"""(?m)(?:^|['"])(?P<name>[\w-]+(?=: )|\w+-[\w-]+|(?i:authorization)): *(?P<secret>[^\r\n'"]+)""",
    r"""(?<!\S)--(?P<name>[\w-]+) +['"]?(?P<secret>[^\s'"-][^\s'"]*)""",
)
_BARE_LOGIN = re.compile(r"""[\w.]+[:/](?!/)(?P<secret>[^\s:'"]{1,99})@\S+""")
"""As in ann/PASSWORD@db. A model's revision has the same form."""

_known: dict[str, str] = {}
"""The secrets that this process has met, each with a label that says where. The newest comes last."""


def _words(name: str) -> str:
    return _STAGE.sub("", "_".join(_WORD.findall(name[-80:])).lower())


@functools.lru_cache(maxsize=4_096)
def _tests_for(name: str) -> list[Callable[[str], Any]] | None:
    """None for a name that is known to be harmless."""
    words = _words(name)
    tests = [fits for names, fits in _BY_NAME if re.fullmatch(names, words)]
    return None if _HARMLESS.fullmatch(words) else tests


def is_secret(name: str, value: Any) -> bool:
    """Whether all of `value` is one. The end of its name tells: `max_tokens` and `key_position` are none."""
    if not (tests := _tests_for(name)) or str(value).lower() in ("", "none", "true", "false"):
        return False
    if isinstance(value, int):  # A flag's digits come as a number.
        return bool(re.fullmatch(_PASSWORD, _words(name))) and len(str(value)) >= SHORTEST
    return isinstance(value, str) and any(fits(value) for fits in tests)


def redacted(value: Any, name: str = "") -> Any:
    """With `HIDDEN` for each secret in it, at any depth, and also within a text such as a URI."""
    return _replaced(value, (name,), lambda secret: HIDDEN)


def secrets_in(value: Any, name: str = "") -> list[str]:
    """Unlike `redacted`, it looks into objects too. Those are never stored, but an env may keep them."""
    found: list[str] = []

    def note(secret: str) -> str:
        found.append(secret)
        return HIDDEN

    _replaced(unpacked(value, lambda part: not isinstance(part, logging.Logger)), (name,), note)
    return [secret for secret in found if secret != HIDDEN]


def unpacked(whole: Any, opens: Callable[[Any], bool]) -> Any:
    """As plain containers. An object that it `opens` becomes a dict of its attributes."""
    numbers: dict[int, int] = {}

    def unpack(value: Any, depth: int) -> Any:
        if isinstance(value, str | int | float | type | ModuleType) or hasattr(type(value), "__array__"):
            return value
        if not depth or id(value) in numbers:  # What comes again counts by its number, which ends cycles.
            return f"#{numbers.get(id(value))}"
        if (parts := _parts_of(value, opens)) is None:
            return value
        if not isinstance(value, tuple):  # Python shares equal ones as it likes.
            numbers[id(value)] = len(numbers)
        if isinstance(parts, Mapping):
            return {key: unpack(item, depth - 1) for key, item in parts.items()}
        return [unpack(item, depth - 1) for item in parts]

    return unpack(whole, depth=50)


def _parts_of(value: Any, opens: Callable[[Any], bool]) -> Mapping[Any, Any] | Sequence[Any] | None:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, dict | MappingProxyType | list | tuple | deque):
        return value
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", None) if opens(value) else None


def is_redacted(value: Any) -> bool:
    return _any_text(value, lambda text: HIDDEN in text)


def _replaced(value: Any, names: tuple[str, ...], change: Callable[[str], str]) -> Any:
    """`names` are its own, last, and those of the containers around it."""
    if type(value) is dict:
        return {
            _replaced(key, ("",), change): _replaced(item, (*names, str(key)), change)
            for key, item in value.items()
        }
    if type(value) in (list, tuple, set):
        return type(value)(_replaced(item, own, change) for item, own in _named(list(value), names))
    if isinstance(value, bytes | bytearray):
        hidden = _replaced(text := value.decode(errors="surrogateescape"), names, change)
        return value if hidden == text else hidden if hidden == HIDDEN else hidden.encode(errors="replace")
    if not isinstance(value, str | int):
        return value
    if _tests_for(names[-1]) is not None and any(is_secret(name, value) for name in names):
        return change(str(value))
    return _replaced_in_text(value, names[-1], change) if isinstance(value, str) else value


def _named(items: list[Any], names: tuple[str, ...]) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """An item may be named by the one before it, as in ["--password", K] or ("X-Api-Key", K)."""
    is_login = len(items) == 2 and names[-1].lower().endswith(("auth", "credentials", "login"))
    if is_login and isinstance(items[0], str):
        yield from zip(items, [("user",), ("password",)], strict=True)
        return
    for before, item in zip([None, *items], items, strict=False):
        if not isinstance(before, str) or not isinstance(item, str | int | bytes) or str(item)[:2] == "--":
            yield item, names
        elif "-" in before or before.istitle() or not _is_plain(str(item)):
            yield item, (before, *names)
        else:  # In a list of plain words, such as ["token", "position"], none names another.
            yield item, names


def _replaced_in_text(text: str, name: str, change: Callable[[str], str]) -> str:
    if len(text) < 20 and not re.search(r"(?i)[:=@]|--|(bearer|token|basic) ", text):
        return text  # Quickly, since it may be one of a long list.
    matches = [match for form, fits in _BY_FORM for match in re.finditer(form, text) if fits(match["secret"])]
    named = (match for form in _NAMED_IN_TEXT for match in re.finditer(form, text))
    matches += [match for match in named if is_secret(match["name"], match["secret"])]
    login = _BARE_LOGIN.fullmatch(text)
    if login and (_CONNECTION.fullmatch(_words(name)) or not _is_plain(login["secret"])):
        matches.append(login)
    pieces, done = [], 0
    for start, end in sorted((match.span("secret") for match in matches), key=lambda at: (at[0], -at[1])):
        if start >= done:
            pieces += [text[done:start], change(text[start:end])]
        done = max(done, end)
    return "".join(pieces) + text[done:] if pieces else text


def keep_secret(label: str, secrets: Sequence[str]) -> None:
    """From now on, this process hides them wherever they turn up."""
    bare = [re.sub(r"(?i)^(bearer|token|basic|key) ", "", secret) for secret in secrets]  # As in a header.
    for number, form in enumerate(dict.fromkeys([*secrets, *bare, *map(unquote, secrets)])):
        if len(form) >= SHORTEST:
            _known.pop(form, None)
            _known[form] = f"{label}#{number}"
            logging.getLogger("covey").addFilter(_scrub_record)


def holds_secret(value: Any) -> bool:
    """Whether a known secret stands in it, or in its lists, tuples and dicts."""
    if not _known or type(value) is int:
        return bool(_known) and value.bit_length() < 256 and str(value) in _known
    return _any_text(value, lambda text: any(secret in text for secret in _known))


def _any_text(value: Any, test: Callable[[str], bool], depth: int = 6) -> bool:
    if type(value) in (dict, list, tuple, set):
        items = [*value, *value.values()] if type(value) is dict else value
        return depth > 0 and any(_any_text(item, test, depth - 1) for item in items)
    if type(value).__name__ == "ndarray":  # The command imports this module before it needs NumPy.
        if value.dtype.kind in "SU":
            return any(_any_text(item, test) for item in value.ravel().tolist())
        value = value.tobytes() if value.ndim == 1 and value.dtype.char in "bB" else None
    if issubclass(type(value), bytes | bytearray):  # `isinstance` would ask the env's object for its class.
        return test(value.decode(errors="surrogateescape"))
    return issubclass(type(value), str) and test(value)


def _pieces(text: str) -> list[str]:
    """Plain text and known secrets, by turns."""
    longest_first = sorted(_known, key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if _known else [text]


def scrubbed(text: str) -> str:
    """Without the known secrets, which an env may have put into an error or an info."""
    return HIDDEN.join(_pieces(text)[::2])


def concealed(value: str | bytes | int) -> dict[str, Any]:
    """Plain text and the labels of secrets, by turns. `revealed` undoes it, in any process that has them."""
    pieces = _pieces(value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value))
    pieces[1::2] = [_known[secret] for secret in pieces[1::2]]
    return {"pieces": pieces, "form": type(value).__name__}


def revealed(hidden: Mapping[str, Any]) -> str | bytes | int | None:
    """None if this process has not been given one of the secrets."""
    secrets, pieces = {label: secret for secret, label in _known.items()}, list(hidden["pieces"])
    if not secrets.keys() >= set(pieces[1::2]):
        return None
    pieces[1::2] = [secrets[label] for label in pieces[1::2]]
    text = "".join(pieces)
    if hidden["form"] == "bytes":
        return text.encode(errors="surrogateescape")
    return int(text) if hidden["form"] == "int" and text.isdecimal() else text


def _scrub_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrubbed(record.getMessage()), ()
    if record.exc_info and record.exc_info[1]:
        record.exc_text = scrubbed("".join(traceback.format_exception(record.exc_info[1])).rstrip())
        record.exc_info = None
    return True
