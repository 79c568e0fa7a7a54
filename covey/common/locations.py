"""Locations, as runs and recordings take them: a path, or a pyarrow filesystem URI."""

import os
import re
from typing import Any

from covey.common.errors import ConfigError
from covey.common.secrets import HIDDEN, keep_secret, redacted, secrets_in

Location = str | os.PathLike[str]
GCS_RETRY_SECONDS = 5


def without_password(location: Location) -> str:
    """Also without a token or a signature among a URI's options."""
    text = os.fspath(location)
    if "://" not in text:
        return text
    place, query = split_query(re.sub(f"(?<=://)([^/:]*:)?{HIDDEN}@", "", redacted(text)))
    options = [option for option in query[1:].split("&") if option and HIDDEN not in option]
    return f"{place}?{'&'.join(options)}" if options else place


def split_query(location: Location) -> tuple[str, str]:
    """The place, and a URI's options from the question mark on. In a path that is a character like any."""
    text = os.fspath(location)
    place = text.partition("?")[0] if "://" in text else text
    return place, text.removeprefix(place)


def open_uri(uri: str) -> tuple[Any, str]:
    """A pyarrow filesystem, and the path in it."""
    import pyarrow
    from pyarrow import fs

    keep_secret("a URI", secrets_in(uri))
    try:
        filesystem, path = fs.FileSystem.from_uri(_with_retry_limit(uri))
    except (pyarrow.ArrowException, OSError) as error:
        shown = without_password(uri)
        raise ConfigError(f"Cannot open {shown}: {str(error).replace(uri, shown)}") from None
    return filesystem, path.rstrip("/")


def _with_retry_limit(uri: str) -> str:
    """On GCS, Arrow would try one call for 15 minutes, past the run's lease and its storage_timeout."""
    if not uri.lower().startswith(("gs://", "gcs://")) or "retry_limit_seconds=" in uri:
        return uri
    return f"{uri}{'&' if '?' in uri else '?'}retry_limit_seconds={GCS_RETRY_SECONDS}"


def has_real_folders(filesystem: Any) -> bool:
    return filesystem.type_name not in ("s3", "gcs", "abfs")


def as_argument(location: str) -> str:
    """So that a command does not take it for a flag."""
    return f"./{location}" if location.startswith("-") else location
