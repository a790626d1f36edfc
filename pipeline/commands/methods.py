"""`craftline methods` writes the methods section of a finished experiment, from the manifests in the store.

An *artifact* is the folder of one built partition of an asset. Its *manifest* records its *recipe*, the settings that
shaped it, with the software, hardware and time that built it. The *home* is the folder that holds the store. A
*variant* is one combination of the values that a sweep tries.
"""

import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from assets.registry import RECIPE_TYPES, STUDIES
from assets.settings import VARIANTS, Experiment
from ops.display.markup import escape_latex, escape_markdown, on_one_line
from ops.display.names import DisplayNames
from ops.display.prose import Paragraph, works_cited_in
from ops.report import main_methods
from ops.report.effective_settings import effective_settings
from ops.report.methods import (
    Facts,
    distinct_manifests,
    library_versions,
    long_values,
    seconds_by_hardware,
    settings_paragraph,
    settings_table,
    shared_settings,
    software_paragraph,
    sweep_paragraph,
)
from pipeline.commands.paper import FinishedVariant, display_names, finished_seed_groups, is_main_study, read_variants
from pipeline.experiments import ExperimentLike, as_experiment
from resources.home.layout import Home


@dataclass(frozen=True, repr=False)
class Methods:
    """`Methods` are a paper's methods section, as `markdown` or `latex`, with the `bibtex` of what it cites."""

    paragraphs: Sequence[Paragraph]
    variants: Sequence[Facts]
    bibtex: str
    appendix: Sequence[tuple[str, str]]  # the key and the whole text of each long setting, if they were asked for

    @property
    def settings(self) -> dict[str, Any]:
        """These settings shaped the result. Of a sweep, they are those that all its variants share."""
        return shared_settings(self.variants)

    @property
    def markdown(self) -> str:
        """The Markdown has the settings as a table, and ends with the BibTeX in a block of code."""
        blocks = ["## Methods", *(paragraph.as_markdown() for paragraph in self.paragraphs)]
        blocks.append(settings_table(self.settings).as_markdown().rstrip())
        for key, text in self.appendix:
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            blocks += [f"**{escape_markdown(key)}**", f"{fence}text\n{text}\n{fence}"]
        return "\n\n".join([*blocks, f"```bibtex\n{self.bibtex}```\n"])

    @property
    def latex(self) -> str:
        """The LaTeX is a section to include, which needs no package. It ends with the BibTeX, as comments."""
        paragraphs = [*self.paragraphs, settings_paragraph(self.settings)]
        blocks = [r"\section*{Methods}", *(paragraph.as_latex() for paragraph in paragraphs)]
        for key, text in self.appendix:
            lines = "".join(f"\\mbox{{}}{escape_latex(on_one_line(line))}\\par\n" for line in text.splitlines())
            heading = rf"\medskip\noindent\textbf{{{escape_latex(key)}}}\par"
            blocks.append(f"{heading}\n{{\\scriptsize\\ttfamily\\raggedright\n{lines}}}")
        comments = "".join(f"% {line}".rstrip() + "\n" for line in self.bibtex.splitlines())
        return "\n\n".join([*blocks, comments])

    def as_json(self) -> dict[str, Any]:
        """Return the section in each format, and the facts that it was written from."""
        manifests = distinct_manifests(self.variants)
        return {
            "markdown": self.markdown,
            "latex": self.latex,
            "bibtex": self.bibtex,
            "settings": self.settings,
            "variants": {variant.name: variant.settings for variant in self.variants if len(self.variants) > 1},
            "libraries": library_versions(manifests),
            "seconds": seconds_by_hardware(manifests),
        }

    def __repr__(self) -> str:
        return self.markdown

    def _repr_markdown_(self) -> str:
        return self.markdown


def methods(
    experiment: ExperimentLike,
    home: Path | str | None = None,
    *,
    names: Mapping[str, str] | None = None,
    appendix: bool = False,
) -> Methods:
    """Write the methods section of a finished experiment or sweep.

    `names` are what to call arms and conditions, as in `{"real": "Ours"}`. `appendix` adds the whole text of the long
    settings, such as a prompt's template, which are otherwise only named.
    """
    experiment = as_experiment(experiment, home)
    opened_home = Home.at(home)
    shown_names = display_names(names, [experiment])
    variants = read_variants(experiment, opened_home)
    all_facts = [_facts_of(variant, opened_home) for variant in variants]

    descriptions = _descriptions(experiment, variants, all_facts, shown_names)
    paragraphs = [*descriptions[0], software_paragraph(all_facts)]
    if len(variants) > 1:
        paragraphs.insert(0, sweep_paragraph(all_facts, is_grid=VARIANTS not in experiment.sweep))

    works = works_cited_in([*paragraphs, *(paragraph for description in descriptions for paragraph in description)])
    long_texts = dict.fromkeys(entry for facts in all_facts for entry in long_values(facts.settings).items())
    bibtex = "\n".join(work.as_bibtex() for work in works)
    return Methods(paragraphs, all_facts, bibtex, list(long_texts) if appendix else [])


def _facts_of(variant: FinishedVariant, home: Home) -> Facts:
    manifests = variant.manifests_behind_the_report()
    settings = effective_settings(manifests, RECIPE_TYPES, home.store, variant.report_recipe)
    return Facts(variant.experiment.name, settings, manifests)


def _descriptions(
    experiment: Experiment, variants: Sequence[FinishedVariant], all_facts: Sequence[Facts], names: DisplayNames
) -> list[list[Paragraph]]:
    """Have the study describe each variant. One that declares no way to do so is told by its settings alone."""
    if is_main_study(variants):
        statistics = main_methods.statistics_paragraph(finished_seed_groups(experiment, variants), names)
        return [[*main_methods.paragraphs(facts, names), statistics] for facts in all_facts]

    module = STUDIES[variants[0].experiment.study].paper
    if module is None:
        return [[]]
    return [pkgutil.resolve_name(module).paragraphs(facts, names) for facts in all_facts]
