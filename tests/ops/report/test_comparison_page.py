import numpy as np
import pytest

from ops.report.comparison_page import comparison_plots
from ops.report.entries import ComparedEntry, compare_entries
from ops.report.sweep import SeedGroup, sweep_curves
from tests.ops.report.studies import SETTINGS, as_results


def plots_of_sweep(widths, conditions=()):
    """Two betas are swept against these widths. `real` earns more with each, and the baseline less."""
    noise = np.random.default_rng(0).normal(size=(2, 4))
    seed_groups = []
    for width in widths:
        for beta in (1, 2):
            mean = 10 * width + beta
            results = as_results({"baseline": noise - mean, "real": noise + mean})
            curves = {"real": [{"step": 1, "mean": mean, "interval": None}]}
            entry = ComparedEntry(f"w{width}b{beta}", SETTINGS, results, curves=curves)
            seed_groups.append(SeedGroup(entry.name, {"awr.beta": beta, "awr.width": width}, {0: entry}))
    comparison = compare_entries([seed_group.finished[0] for seed_group in seed_groups])
    return comparison_plots(comparison | {"sweeps": sweep_curves(seed_groups), "conditions": list(conditions)})


def title_of(plot):
    return plot.title(plot.style.names)


def rows_drawn(plot):
    return [label.get_text() for label in plot.draw(plot.style).axes[0].get_yticklabels()]


@pytest.fixture(scope="module")
def large():
    return plots_of_sweep(range(1, 12), conditions=["zeroed"])


def test_a_small_sweep_is_drawn_whole():
    plots = plots_of_sweep(range(1, 6))
    assert len(rows_drawn(plots["returns"])) == 20
    assert {title_of(plot) for plot in plots.values()} == {""}


def test_a_large_sweep_shows_where_real_earns_most_and_least_and_says_so(large):
    best = ["w11b2", "w11b1", "w10b2", "w10b1", "w9b2", "w9b1", "w8b2"]
    worst = ["w4b1", "w3b2", "w3b1", "w2b2", "w2b1", "w1b2", "w1b1"]
    expected = [f"{name}: {player}" for player in ("baseline", "real") for name in best + worst]
    assert rows_drawn(large["returns"]) == expected
    assert title_of(large["returns"]) == (
        "Experiments under the condition zeroed. "
        "Of 22 entries, the 7 in which real earns most and the 7 in which it earns least. The rest are not drawn."
    )
    assert len(rows_drawn(large["differences"])) == 28


def test_a_large_sweep_has_few_curves_and_few_panels(large):
    curves = large["curves-real"]
    [axes] = curves.draw(curves.style).axes
    assert [line.get_ydata()[0] for line in axes.lines] == [112, 111, 102, 101, 92, 31, 22, 21, 12, 11]
    assert "Of 22 entries, the 5 in which" in title_of(curves)

    by_beta = large["return-by-awr.beta"]
    panels = by_beta.draw(by_beta.style).axes
    assert [axes.get_title() for axes in panels] == [f"width {width}" for width in (1, 3, 5, 7, 9, 11)]
    assert "Of 11 combinations of the other swept keys, 6 that" in title_of(by_beta)


def test_the_numbers_of_a_plot_keep_what_its_figure_leaves_out(large):
    names = ("returns", "differences", "curves-real", "return-by-awr.beta", "gain-by-awr.beta")
    assert [len(large[name].numbers) for name in names] == [44, 42, 22, 44, 22]
