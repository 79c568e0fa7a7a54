"""Users' text where it is shown: in a terminal, a figure or a tracker."""

import hashlib
import re

_UNSHOWABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
"""Controls, which a terminal obeys and XML forbids, and the bytes of a name that is not UTF-8."""


def showable(text: str) -> str:
    """On one line, with an escape such as \\x1b for each character that is no text."""
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def short_digest(*texts: str) -> str:
    """Eight letters that keep apart what a name or a label has no room to tell."""
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:8]
