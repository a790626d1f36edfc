"""Paragraphs with citations are written here as Markdown or LaTeX. Whatever text they hold stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ops.display.markup import escape_latex, escape_markdown, on_one_line


@dataclass(frozen=True)
class Work:
    """A `Work` is something to cite."""

    key: str
    short_form: str  # as in "Peng et al., 2019"
    kind: str  # of BibTeX entry
    fields: Mapping[str, str]

    def as_bibtex(self) -> str:
        """Return the work's BibTeX entry."""
        fields = "".join(f"  {name} = {{{value}}},\n" for name, value in self.fields.items())
        return f"@{self.kind}{{{self.key},\n{fields}}}\n"


Part = str | Work
"""A paragraph is made of pieces of text, which bring their own spaces, and of works to cite between them."""


@dataclass(frozen=True)
class Paragraph:
    """A `Paragraph` opens with a heading in the same line."""

    heading: str
    parts: Sequence[Part]
    is_fine_print: bool = False

    def as_markdown(self) -> str:
        """Return the paragraph on one line, with citations by author and year."""
        text = "".join(f" ({part.short_form})" if isinstance(part, Work) else part for part in self.parts)
        return f"**{escape_markdown(self.heading)}.** {escape_markdown(on_one_line(text))}"

    def as_latex(self) -> str:
        """Return the paragraph on one line. It needs no package."""
        text = "".join(rf"~\cite{{{part.key}}}" if isinstance(part, Work) else _latex_of(part) for part in self.parts)
        size = r"\scriptsize\raggedright" if self.is_fine_print else r"\sloppy"
        return rf"{{{size}\noindent\textbf{{{escape_latex(self.heading)}.}} {text.strip()}\par}}"


def works_cited_in(paragraphs: Iterable[Paragraph]) -> list[Work]:
    """Return each work that these paragraphs cite, once."""
    parts = [part for paragraph in paragraphs for part in paragraph.parts]
    return list({part.key: part for part in parts if isinstance(part, Work)}.values())


def _latex_of(text: str) -> str:
    """Escape a piece of a paragraph, keeping the spaces at its ends. A line may break inside a model's name."""
    escaped = escape_latex(re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text))
    return re.sub(r"[/@](?=\w)", r"\g<0>\\allowbreak{}", escaped)
