"""The benchmark `coverage` simulates studies whose truth is known, and counts how often Craftline judges them rightly.

It tries the intervals, the verdicts and the stated power. A *lead* is the mean return of the arm `real` less that of a
control. The tests of the comparison use these simulations too.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.stats import t

from ops.display.text import table
from ops.evaluation.comparison import Claims, Returns
from ops.evaluation.power import Noise, TableSize, larger_sizes
from ops.evaluation.results import Results
from ops.evaluation.settings import UNSEEN_TEXTS
from ops.policies.arms import BASELINE, CONTROLS, REAL
from ops.report.entries import ComparedEntry
from ops.report.settings import GAIN, NO_USEFUL_GAIN
from ops.report.stages import Stage, next_stage
from ops.report.sweep import SeedGroup, pooled_verdicts, sweep_answers
from ops.report.verdict import Evidence

_ARMS = (REAL.name, *CONTROLS)
_STAGED_POWER = 0.95  # a study in stages finds a gain of the margin at least so often
FAR = 100.0  # a lead that no luck could hide


@dataclass(frozen=True)
class Luck:
    """`Luck` has the standard deviation that each source of luck adds to a return. The defaults are like the demo's.

    Each arm draws its luck apart from the others.
    """

    episode: float = 0.9
    world: float = 0.3
    seed: float = 0.1
    dataset: float = 0.1
    run: float = 0.1  # of one training seed on one dataset
    text: float = 0.0  # of each time that an unseen text appears


MEASURED = Luck()
LARGEST = {
    "episode": Luck(world=0, seed=0, dataset=0, run=0),
    "world": Luck(world=2),
    "seed": Luck(seed=0.3),
    "dataset": Luck(dataset=0.3),
    "run": Luck(run=0.3),
    "text": Luck(text=0.5),
}
"""Each source is the largest in one of these, but not so large that the others vanish, which is the easier case."""


@dataclass(frozen=True)
class Design:
    """A `Design` is the size of a study. If it has unseen `texts`, each episode shows `texts_per_episode` of them."""

    datasets: int = 1
    seeds: int = 3
    worlds: int = 64
    texts: int = 0
    texts_per_episode: int = 1

    def __str__(self) -> str:
        parts = [f"{self.datasets} datasets"] if self.datasets > 1 else []
        parts.append(f"{self.seeds} seeds")
        if self.texts:
            parts.append(f"{self.texts_per_episode} of {self.texts} texts")
        return ", ".join(parts)

    @property
    def sources(self) -> list[str]:
        """The study's intervals cover these sources of luck, each of which is a field of `Luck`."""
        sources = ["episode", "world", "seed"]
        if self.datasets > 1:
            sources += ["dataset", "run"]
        if self.texts:
            sources.append("text")
        return sources


FIXED_DESIGNS = (
    Design(seeds=2),
    Design(seeds=3),
    Design(seeds=10),
    Design(datasets=2),
    Design(datasets=3),
    Design(datasets=5),
    Design(texts=16),
    Design(texts=16, texts_per_episode=8),
    Design(texts=96, texts_per_episode=6),
    Design(datasets=3, texts=16),
)


def draw_study(generator: np.random.Generator, design: Design, luck: Luck) -> dict[str, Returns]:
    """Draw each arm's returns (datasets, seeds, worlds), whose true means are all zero."""
    # Each source has one draw for each cell of its shape, and is the same along the other axes.
    shapes = {
        "episode": (design.datasets, design.seeds, design.worlds),
        "world": (design.worlds,),
        "seed": (design.seeds, 1),
    }
    if design.datasets > 1:
        shapes["dataset"] = (design.datasets, 1, 1)
        shapes["run"] = (design.datasets, design.seeds, 1)

    texts_by_world = generator.integers(max(design.texts, 1), size=(design.worlds, design.texts_per_episode))
    world_of_text = np.repeat(np.arange(design.worlds), design.texts_per_episode)
    texts = pl.DataFrame({"world": world_of_text, UNSEEN_TEXTS: texts_by_world.ravel().astype(str)})
    world_difficulty = generator.normal(0, 0.7, design.worlds)  # which all arms share

    players = {}
    for arm in _ARMS:
        arm_luck = sum(generator.normal(0, getattr(luck, source), shape) for source, shape in shapes.items())
        returns = Returns(world_difficulty + arm_luck, tuple(range(design.seeds)), tuple(range(design.datasets)))
        if design.texts:
            text_luck = generator.normal(0, luck.text, design.texts)
            returns = replace(returns, table=returns.table + text_luck[texts_by_world].sum(axis=1), texts=texts)
        players[arm] = returns
    return players


def with_leads(players: Mapping[str, Returns], leads: Mapping[str, float]) -> dict[str, Returns]:
    """Give `real` a true lead over some controls, by lowering their returns."""
    return {arm: replace(returns, table=returns.table - leads.get(arm, 0)) for arm, returns in players.items()}


# --- Studies of a fixed size ---


class Shares(NamedTuple):
    """`Shares` says how often studies of one size were right or wrong, and how wide their intervals were."""

    covered: float  # the share of intervals that held the truth
    false_gains: float  # where `real` beats all but one control by far, which is the rule's hardest case
    false_noes: float  # "no useful gain", where the true lead over every control is the margin
    width: float  # over that of Student's interval on the scarcest source, if the true variance were known


def simulate_fixed_design(design: Design, luck: Luck, studies: int) -> Shares:
    """Judge studies of one fixed size."""
    generator = np.random.default_rng(0)
    leads = []
    false_gains = []
    false_noes = []
    for _ in range(studies):
        evidence = Evidence(draw_study(generator, design, luck))
        leads += evidence.leads.values()
        # A lead moves an interval and leaves its width, so one study stands for every truth.
        false_gains.append(evidence.leads["lexical"].sign > 0)
        false_noes.append(evidence.largest_gain < 0)

    means = np.array([lead.mean for lead in leads])
    half_widths = np.array([lead.interval[1] - lead.mean for lead in leads])
    scarcest = min(count for count in (design.datasets, design.seeds, design.worlds, design.texts) if count > 1)
    students_half_width = t.ppf(0.975, scarcest - 1) * means.std()
    return Shares(
        covered=np.mean(abs(means) <= half_widths),
        false_gains=np.mean(false_gains),
        false_noes=np.mean(false_noes),
        width=half_widths.mean() / students_half_width,
    )


def simulate_power(design: Design, luck: Luck, studies: int, pilots: int = 50) -> float:
    """Return how often a study finds a true gain of the size that an earlier, pilot study called detectable."""
    generator = np.random.default_rng(0)
    detectable_effects = []
    for _ in range(pilots):
        pilot = Evidence(draw_study(generator, design, luck))
        noise = Noise.of(list(pilot.differences.values()))
        detectable_effects.append(noise.detectable_effect(noise.measured_size))

    detections = []
    for effect in itertools.islice(itertools.cycle(detectable_effects), studies):
        players = with_leads(draw_study(generator, design, luck), dict.fromkeys(CONTROLS, effect))
        detections.append(all(lead.sign > 0 for lead in Evidence(players).leads.values()))
    return float(np.mean(detections))


# --- Sweeps ---


class SweepShares(NamedTuple):
    """`SweepShares` says how often a sweep was right or wrong, where in truth none of its values differ."""

    covered: float  # the intervals of all the best value's leads held the truth at once
    false_better: float  # one value was called better than the others
    false_gains: float  # a pooled verdict was a gain, where `real` beats the baseline by far and ties with `lexical`


def simulate_sweep(values: int, design: Design, luck: Luck, studies: int) -> SweepShares:
    """Judge sweeps over `seed` and over one key that has so many `values`."""
    generator = np.random.default_rng(0)
    covered = []
    false_better = []
    false_gains = []
    for _ in range(studies):
        mixes = [_as_mix(value, draw_study(generator, design, luck)) for value in range(values)]
        [answer] = sweep_answers(mixes)
        verdicts = [Evidence(mix.players, claims=Claims(values)).verdict.word for mix in mixes]
        covered.append(all(lead["interval"][0] <= 0 <= lead["interval"][1] for lead in answer["leads"]))
        false_better.append(answer["better"] is not None)
        false_gains.append(GAIN in verdicts)

    # The verdicts were worked out by a shortcut, which is checked on the last sweep against what a report shows.
    assert [pooled["verdict"] for pooled in pooled_verdicts(mixes).values()] == verdicts
    return SweepShares(float(np.mean(covered)), float(np.mean(false_better)), float(np.mean(false_gains)))


def _as_mix(value: int, players: Mapping[str, Returns]) -> SeedGroup:
    """Present drawn returns as the finished variants of a sweep that share one value of `awr.beta`."""
    players = with_leads(players, {BASELINE.name: FAR})
    variants_by_dataset = {}
    for dataset in players[REAL.name].datasets:
        results = {}
        for arm in (REAL.name, BASELINE.name, "lexical"):
            returns_by_seed = enumerate(players[arm].table[dataset])
            results[arm] = {seed: Results(pl.DataFrame({"return": returns})) for seed, returns in returns_by_seed}
        variants_by_dataset[dataset] = ComparedEntry("", {"env.name": "", "evaluation.seed": 0}, results)
    return SeedGroup(str(value), {"awr.beta": value}, variants_by_dataset, ["the dataset"])


# --- Studies that go on in stages until they are decided ---


class StagedShares(NamedTuple):
    """`StagedShares` says how studies ended that went on until they were decided, and what they cost."""

    covered: float  # by the last stage's interval for `real - baseline`
    gains: float
    noes: float  # "no useful gain"
    cost: float  # over that of the cheapest fixed study of six arms with the same power


def simulate_stages(leads: Mapping[str, float], margin: float, luck: Luck, studies: int) -> StagedShares:
    """Run studies until they are decided. `leads` are the true ones of `real`, by control."""
    first = Stage.first(seeds=3, worlds=32)
    covered = []
    verdicts = []
    costs = []
    for study in range(studies):
        evidence, cost = _run_until_decided(study, first, leads, margin, luck)
        low, high = evidence.leads[BASELINE.name].interval
        covered.append(low <= leads.get(BASELINE.name, 0) <= high)
        verdicts.append(evidence.verdict.word)
        costs.append(cost)

    return StagedShares(
        covered=float(np.mean(covered)),
        gains=verdicts.count(GAIN) / studies,
        noes=verdicts.count(NO_USEFUL_GAIN) / studies,
        cost=float(np.mean(costs)) / _cost_of_fixed_study(first.size, margin, luck),
    )


def _run_until_decided(
    study: int, first: Stage, leads: Mapping[str, float], margin: float, luck: Luck
) -> tuple[Evidence, int]:
    """Return a study's evidence at its last stage, and the cost of all its stages, in episodes."""
    cost = 0
    worlds_played: dict[tuple[str, int], int] = {}  # by each policy, which is an arm and a seed
    stage: Stage | None = first
    while stage:
        arms = _ARMS if stage.has_controls else (REAL.name, BASELINE.name)
        players = {arm: _draw_stage(study, arm, stage, luck) for arm in arms}
        evidence = Evidence(with_leads(players, leads), margin=margin, claims=stage.claims)

        for policy in itertools.product(arms, range(stage.seeds)):
            if policy not in worlds_played:
                cost += first.worlds  # its training counts as much as a first evaluation
            if worlds_played.get(policy) != stage.worlds:
                cost += stage.worlds  # all its episodes, since an evaluation is never extended
            worlds_played[policy] = stage.worlds
        stage = next_stage(stage, evidence, first)
    return evidence, cost


def _draw_stage(study: int, arm: str, stage: Stage, luck: Luck) -> Returns:
    """Draw an arm's returns at one stage. A later stage has the same luck in the seeds and worlds of an earlier one."""

    def normal(stream: int, spread: float, size: int, seed: int = 0) -> np.ndarray:
        return np.random.default_rng([study, _ARMS.index(arm), stream, seed]).normal(0, spread, size)

    episode_luck = np.array([normal(0, luck.episode, stage.worlds, seed) for seed in range(stage.seeds)])
    world_luck = normal(1, luck.world, stage.worlds)
    seed_luck = normal(2, luck.seed, stage.seeds)[:, None]
    return Returns.of_seeds(episode_luck + world_luck + seed_luck)


def _cost_of_fixed_study(first: TableSize, margin: float, luck: Luck) -> float:
    """Return the cost of the cheapest study of one stage that is as sure to find a gain of `margin`.

    It is given the true noise, which a real one would have to guess.
    """
    # The axes are those of a table of returns, where 1 is seeds and 2 is worlds. A lead has the luck of two arms.
    spreads_by_axes = {(1,): luck.seed, (2,): luck.world, (1, 2): luck.episode}
    variances = {axes: np.full(len(CONTROLS), 2 * spread**2) for axes, spread in spreads_by_axes.items()}
    noise = Noise(first, variances)

    sizes = sorted(larger_sizes(first), key=lambda size: size.cost(first.worlds))
    cheapest = next(size for size in sizes if noise.detectable_effect(size, power=_STAGED_POWER) <= margin)
    return len(_ARMS) * cheapest.cost(first.worlds)


# --- The tables in the docs ---


def coverage(_: object = None, studies: int = 1000) -> None:
    """Print the tables of fixed designs, of sweeps, and of studies in stages."""
    _print_fixed_designs(studies)
    _print_sweeps(studies // 4)
    _print_stages(studies // 2)


def _print_fixed_designs(studies: int) -> None:
    """Print each design's worst shares, with each source of luck in turn as the largest."""
    rows = []
    for design in FIXED_DESIGNS:
        by_source = [simulate_fixed_design(design, LARGEST[source], studies) for source in design.sources]
        power = simulate_power(design, replace(MEASURED, text=0.3), studies // 2)
        rows.append(
            (
                str(design),
                f"{min(shares.covered for shares in by_source):.1%}",
                f"{max(shares.covered for shares in by_source):.1%}",
                f"{max(shares.false_gains for shares in by_source):.1%}",
                f"{max(shares.false_noes for shares in by_source):.1%}",
                f"{max(shares.width for shares in by_source):.2f}",
                f"{power:.0%}",
            )
        )
    print(table(("design", "least covered", "most", "false gains", "false noes", "width", "power"), rows), flush=True)


def _print_sweeps(studies: int) -> None:
    """Print a sweep's worst shares, with each source of luck in turn as the largest."""
    design = Design(datasets=3)
    by_source = [simulate_sweep(4, design, LARGEST[source], studies) for source in design.sources]
    covered, false_better, false_gains = np.transpose(by_source)
    worst = SweepShares(covered.min(), false_better.max(), false_gains.max())
    print(f"\nSweeps of 4 values, with {design}: {worst}\n")


def _print_stages(studies: int) -> None:
    """Print how studies in stages end, for each truth and each kind of noise."""
    margin = 0.3
    leads_by_truth = {
        "no gain": {},
        "half the margin": dict.fromkeys(CONTROLS, margin / 2),
        "the margin": dict.fromkeys(CONTROLS, margin),
        "a gain over all but lexical": dict.fromkeys(CONTROLS.keys() - {"lexical"}, FAR),
    }
    lucks = {"measured": MEASURED, "episode": LARGEST["episode"], "world": Luck(world=1), "seed": LARGEST["seed"]}

    rows = []
    for truth, leads in leads_by_truth.items():
        for noise, luck in lucks.items():
            shares = simulate_stages(leads, margin, luck, studies)
            percentages = [f"{share:.1%}" for share in (shares.covered, shares.gains, shares.noes)]
            rows.append((truth, noise, *percentages, f"{shares.cost:.2f}"))
    print(table(("truth", "noise", "covered", "gain", "no useful gain", "cost"), rows))
