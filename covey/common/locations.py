"""Locations, as runs and recordings take them: a path, or a pyarrow filesystem URI."""

import os
import re
from typing import Any

from covey.common.errors import ConfigError

Location = str | os.PathLike[str]


def without_password(location: Location) -> str:
    text = os.fspath(location)
    # An S3 secret can hold slashes. Anywhere else, a slash after HOST:PORT begins the path.
    if not text.lower().startswith("s3://") and re.match(r"[^/]+://[^/@]*:\d+/", text):
        return text
    return re.sub(r"(?<=://)[^/@?]*:[^@]*@", "", text)


def split_query(location: Location) -> tuple[str, str]:
    """The place, and a URI's options from the question mark on. In a path that is a character like any."""
    text = os.fspath(location)
    place = text.partition("?")[0] if "://" in text else text
    return place, text.removeprefix(place)


def open_uri(uri: str) -> tuple[Any, str]:
    """A pyarrow filesystem, and the path in it."""
    import pyarrow
    from pyarrow import fs

    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
    except (pyarrow.ArrowException, OSError) as error:
        shown = without_password(uri)
        raise ConfigError(f"Cannot open {shown}: {str(error).replace(uri, shown)}") from None
    return filesystem, path.rstrip("/")


def has_real_folders(filesystem: Any) -> bool:
    return filesystem.type_name not in ("s3", "gcs", "abfs")


def as_argument(location: str) -> str:
    """So that a command does not take it for a flag."""
    return f"./{location}" if location.startswith("-") else location
