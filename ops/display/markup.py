"""Text is escaped here for Markdown and LaTeX, so that whatever it holds is shown, and never run as markup."""

import re
import unicodedata

_CONTROL_CHARACTER = r"[\x00-\x1f\x7f-\x9f]"
_MARKDOWN_MARK = r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word is no mark
_LATEX_ESCAPES = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # which the row before would take for its own options
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "−": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≈": r"$\approx$",
    "→": r"$\rightarrow$",
}
_LAST_LATIN_LETTER = "ž"
_NOT_IN_DEFAULT_FONTS = "«»ÐÞðþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų"
_PUNCTUATION_IN_PDFLATEX = "–—‘’“”…"
_GREEK_IN_LATEX = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"  # the other letters look Latin, and have no command


def on_one_line(text: str) -> str:
    """Replace each run of spaces, line breaks and control characters with one space."""
    words = re.sub(_CONTROL_CHARACTER, " ", text).split()
    return " ".join(words)


def escape_markdown(text: str) -> str:
    """Escape text that goes inside a line of Markdown."""
    with_backslashes = re.sub(_MARKDOWN_MARK, r"\\\g<0>", text)
    # These get entities, since Python-Markdown, unlike CommonMark, takes no backslash before them.
    return re.sub(r"[&<>~$]", lambda match: f"&#{ord(match[0])};", with_backslashes)


def escape_latex(text: str) -> str:
    """Escape text for LaTeX. A character that would stop pdflatex is shown there by its code, as in U+68EE."""
    escaped = "".join(_latex_character(character) for character in text)
    return re.sub("-(?=-)", "-{}", escaped)  # LaTeX would join hyphens into a dash


def _latex_character(character: str) -> str:
    if character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[character]
    is_plain_latin = character <= _LAST_LATIN_LETTER and character not in _NOT_IN_DEFAULT_FONTS
    if is_plain_latin or character in _PUNCTUATION_IN_PDFLATEX:
        return character
    if character in _GREEK_IN_LATEX:
        letter = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{letter.capitalize() if character.isupper() else letter.lower()}$"
    return rf"\ifdefined\Umathchar {character}\else U+{ord(character):04X}\fi{{}}"  # only Unicode engines define it
