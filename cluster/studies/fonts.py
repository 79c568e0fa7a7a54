"""Fonts for a figure's text, which may be in any script."""

from collections.abc import Iterable


def fonts_for(text: str) -> tuple[list[str], set[str]]:
    """The usual font and any others that `text` needs, and the characters that no installed font has."""
    from matplotlib import font_manager, rcParams

    def lacking(families: list[str], letters: Iterable[str]) -> set[str]:
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=families)))
        return {letter for letter in letters if not font.get_char_index(ord(letter))}

    families = list(rcParams["font.family"])
    missing = lacking(families, text)
    regular = {
        font.name for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)
    }
    for name in sorted(regular):
        # Last Resort has a placeholder for everything.
        if missing and not name.startswith("Last Resort") and (still := lacking([name], missing)) != missing:
            families, missing = [*families, name], still
    return families, missing
