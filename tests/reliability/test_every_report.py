"""Every study's result can be read on a phone, and put in a paper."""

import pytest

from assets.registry import GRAPH
from pipeline import load_experiment
from pipeline.commands.methods import methods
from pipeline.commands.paper import paper_table
from tests.pipeline.browser import open_page
from tests.pipeline.phone import check_on_a_phone
from tests.reliability.every_asset import CLIP, PEBBLE, SKILL


@pytest.mark.needs("chromium")
def test_on_a_phone_plots_are_readable_and_a_cut_table_says_so(main_study, further_studies):
    artifacts = [*main_study.artifacts, *further_studies.artifacts]
    reports = {each.manifest.asset: each for each in artifacts if GRAPH[each.manifest.asset].is_report}
    assert reports.keys() == {name for name, kind in GRAPH.items() if kind.is_report}
    with open_page() as page:
        for report in reports.values():
            page.goto((report.path / "index.html").as_uri())
            cut_tables, plots = check_on_a_phone(page)
            assert cut_tables >= 1
            assert plots >= 2


def test_each_further_study_has_a_table_and_methods(further_studies):
    encoder = further_studies.build.keywords["encoder"]
    for source, overrides, row, setting in [
        ("skills-smoke", [SKILL], "collect_wood (learned)", "skills.steps_per_skill"),
        ("clip-smoke", [*CLIP, encoder], "lambda_0.1", "clip.encoder.revision"),
        ("preferences-smoke", PEBBLE, "pebble", "preferences.sac.tau"),
    ]:
        experiment = load_experiment(source, overrides)
        assert f"\n| {row} | " in paper_table(experiment, further_studies.home).markdown
        written = methods(experiment, further_studies.home)
        assert setting in written.settings
        assert "**Statistics.**" in written.markdown
        assert not any(key.startswith(("awr.", "labeller.")) for key in written.settings)
