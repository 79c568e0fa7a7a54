"""Plain text tables."""

from collections.abc import Collection, Mapping, Sequence

from rich.cells import cell_len

from covey.common.text import showable


def table(rows: Sequence[Mapping[str, str]], right: Collection[str] = ()) -> str:
    """The rows' keys are the heads. An empty column is left out, and those in `right` are aligned there."""
    rows = [{showable(head): showable(text) for head, text in row.items()} for row in rows]
    heads = [head for head in rows[0] if any(row[head] for row in rows)]
    widths = {head: max(map(cell_len, [head, *(row[head] for row in rows)])) for head in heads}

    def padded(head: str, text: str) -> str:
        gap = " " * (widths[head] - cell_len(text))
        return gap + text if head in right else text + gap

    lines = [{head: head for head in heads}, *rows]
    return "\n".join("  ".join(padded(head, line[head]) for head in heads).rstrip() for line in lines)
