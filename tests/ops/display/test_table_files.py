import csv
import io
import subprocess
from xml.etree import ElementTree

import polars as pl
import pytest
from markdown import markdown

from ops.display.markup import escape_latex
from ops.display.table_files import as_csv, as_latex, as_markdown

TEXTS = [
    "[1] a|b *c* _d_ e_f `g` <script>h</script> &amp; $i$ ~~j~~ ![k](l) \\",
    r"* 100% {#1} \input{secret} x^2 -- ^^5c",
    "=1+1",
    "-2",
    "@SUM(A1)",
]
TABLE = pl.DataFrame({"text": TEXTS, "mean": [-1.234] * len(TEXTS)})


def test_markdown_renders_back_to_the_same_text():
    page = ElementTree.fromstring(markdown(as_markdown(TABLE), extensions=["tables"]))
    assert [[cell.text for cell in row] for row in page.find("tbody")] == [[text, "-1.23"] for text in TEXTS]


def test_a_spreadsheet_gets_no_formula_and_every_number_whole():
    _, *rows = csv.reader(io.StringIO(as_csv(TABLE)))
    assert rows == [[f"'{text}" if text[0] in "=-@" else text, "-1.234"] for text in TEXTS]


def test_latex_has_no_command_or_mark_of_the_texts_own():
    assert as_latex(TABLE[1]).splitlines()[4] == (
        r"{*} 100\% \{\#1\} \textbackslash{}input\{secret\} x\textasciicircum{}2 -{}- "
        r"\textasciicircum{}\textasciicircum{}5c & $-$1.23 \\"
    )


@pytest.mark.needs("tex")
def test_no_latin_letter_stops_a_document_with_no_packages(tmp_path):
    letters = " ".join(filter(str.isalpha, map(chr, range(0xC0, 0x180))))
    document = rf"\documentclass{{article}}\begin{{document}}{escape_latex(f'«{letters}»')}\end{{document}}"
    (tmp_path / "letters.tex").write_text(document)
    subprocess.run(["pdflatex", "-halt-on-error", "letters.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)


@pytest.mark.needs("tex")
def test_latex_typesets_the_same_text(tmp_path):
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{booktabs,lmodern}\begin{document}\tiny"
    (tmp_path / "table.tex").write_text(f"{preamble}\n{as_latex(TABLE)}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "table.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    typeset = subprocess.check_output(["pdftotext", "-raw", tmp_path / "table.pdf", "-"], text=True)
    assert [text for text in TEXTS if text.replace(" ", "") not in typeset.replace(" ", "")] == []
