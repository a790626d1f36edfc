"""How often intervals, verdicts and the stated power are right, on simulated studies whose truth is known."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.stats import t

from ops.display.text import table
from ops.evaluation.comparison import Claims, Returns
from ops.evaluation.power import Noise, Size, larger_sizes
from ops.evaluation.results import Results
from ops.evaluation.settings import UNSEEN_TEXTS
from ops.policies.arms import BASELINE, CONTROLS, REAL
from ops.report.entries import Entry
from ops.report.settings import GAIN, NO_USEFUL_GAIN
from ops.report.stages import Stage, next_stage
from ops.report.sweep import Mix, pooled_verdicts, sweep_answers
from ops.report.verdict import Evidence

ARMS = (REAL.name, *CONTROLS)
STAGED_POWER = 0.95  # a study in stages finds a gain of the margin at least so often
FAR = 100.0  # a lead that no luck could hide


@dataclass(frozen=True)
class Luck:
    """The standard deviation of each arm's own luck in an episode's return. The defaults are like the demo's."""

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
"""Each source in turn as the largest, but not so large that the others vanish, which would be the easier case."""


@dataclass(frozen=True)
class Design:
    """The size of a study. With texts, each episode shows `texts_per_episode` of them."""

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
        """Name the sources of luck that its intervals cover."""
        pooled = ["dataset", "run"] if self.datasets > 1 else []
        return ["episode", "world", "seed", *pooled, *(["text"] if self.texts else [])]


def draw_study(generator: np.random.Generator, design: Design, luck: Luck) -> dict[str, Returns]:
    """Draw each arm's returns, whose true means are all zero."""
    datasets, seeds, worlds = design.datasets, design.seeds, design.worlds
    shapes = {"episode": (datasets, seeds, worlds), "world": (worlds,), "seed": (seeds, 1)}
    if datasets > 1:
        shapes |= {"dataset": (datasets, 1, 1), "run": (datasets, seeds, 1)}
    shown = generator.integers(max(design.texts, 1), size=(worlds, design.texts_per_episode))
    texts = pl.DataFrame({"world": np.indices(shown.shape)[0].ravel(), UNSEEN_TEXTS: shown.ravel().astype(str)})
    shared = generator.normal(0, 0.7, worlds)
    players = {}
    for arm in ARMS:
        returns = shared + sum(generator.normal(0, getattr(luck, source), shape) for source, shape in shapes.items())
        players[arm] = Returns(returns, tuple(range(seeds)), tuple(range(datasets)))
        if design.texts:
            effects = generator.normal(0, luck.text, design.texts)
            players[arm] = replace(players[arm], table=returns + effects[shown].sum(axis=1), texts=texts)
    return players


def with_leads(players: Mapping[str, Returns], leads: Mapping[str, float]) -> dict[str, Returns]:
    """Give `real` a true lead over some controls."""
    return {arm: replace(returns, table=returns.table - leads.get(arm, 0)) for arm, returns in players.items()}


class Shares(NamedTuple):
    """How often each thing happened."""

    covered: float
    false_gains: float  # where `real` beats all but one control by far, which is the rule's hardest case
    false_noes: float  # "no useful gain", where the true lead over every control is the margin
    width: float  # over that of Student's interval on the scarcest source, if the true variance were known


def simulate(design: Design, luck: Luck, studies: int) -> Shares:
    """Judge studies of one fixed size."""
    generator = np.random.default_rng(0)
    leads, false_gains, false_noes = [], [], []
    for _ in range(studies):
        evidence = Evidence(draw_study(generator, design, luck))
        leads += evidence.leads.values()
        # A lead moves an interval and leaves its width, so one study stands for every truth.
        false_gains.append(evidence.leads["lexical"].sign > 0)
        false_noes.append(evidence.largest_gain < 0)
    means = np.array([lead.mean for lead in leads])
    half_widths = np.array([lead.interval[1] - lead.mean for lead in leads])
    scarcest = min(count for count in (design.datasets, design.seeds, design.worlds, design.texts) if count > 1)
    students = t.ppf(0.975, scarcest - 1) * means.std()
    return Shares(
        np.mean(abs(means) <= half_widths), np.mean(false_gains), np.mean(false_noes), half_widths.mean() / students
    )


def power_found(design: Design, luck: Luck, studies: int, pilots: int = 50) -> float:
    """Give how often a study finds a true gain of the size that an earlier one called detectable."""
    generator = np.random.default_rng(0)
    stated = []
    for _ in range(pilots):
        noise = Noise.of(list(Evidence(draw_study(generator, design, luck)).differences.values()))
        stated.append(noise.detectable_effect(noise.measured))
    found = []
    for effect in itertools.islice(itertools.cycle(stated), studies):
        players = with_leads(draw_study(generator, design, luck), dict.fromkeys(CONTROLS, effect))
        found.append(all(lead.sign > 0 for lead in Evidence(players).leads.values()))
    return float(np.mean(found))


class SweepShares(NamedTuple):
    """How often a sweep, none of whose values or arms differ, said otherwise."""

    covered: float  # all of the best value's leads at once
    false_better: float
    false_gains: float  # in any of its pooled verdicts, where `real` beats the baseline by far


def simulate_sweep(values: int, design: Design, luck: Luck, studies: int) -> SweepShares:
    """Judge sweeps over one key and over `seed`."""
    generator = np.random.default_rng(0)
    outcomes = []
    for _ in range(studies):
        mixes = [_mix(value, draw_study(generator, design, luck)) for value in range(values)]
        [answer] = sweep_answers(mixes)
        is_covered = all(lead["interval"][0] <= 0 <= lead["interval"][1] for lead in answer["leads"])
        verdicts = [Evidence(mix.players, claims=Claims(values)).verdict.word for mix in mixes]
        outcomes.append([is_covered, answer["better"] is not None, GAIN in verdicts])
    assert [pooled["verdict"] for pooled in pooled_verdicts(mixes).values()] == verdicts
    return SweepShares(*np.mean(outcomes, axis=0).tolist())


def _mix(value: int, players: Mapping[str, Returns]) -> Mix:
    players = with_leads(players, {BASELINE.name: FAR})
    finished = {}
    for dataset in players[REAL.name].datasets:
        results = {
            arm: {seed: Results(pl.DataFrame({"return": row})) for seed, row in enumerate(players[arm].table[dataset])}
            for arm in (REAL.name, BASELINE.name, "lexical")
        }
        finished[dataset] = Entry("", {"env.name": "", "evaluation.seed": 0}, results)
    return Mix(str(value), {"awr.beta": value}, finished, ["the dataset"])


class StagedShares(NamedTuple):
    """How studies that went on until they were decided came out."""

    covered: float  # by the last stage's interval for `real - baseline`
    gains: float
    noes: float
    cost: float  # over that of the cheapest fixed study of six arms with the same power


def simulate_stages(leads: Mapping[str, float], margin: float, luck: Luck, studies: int) -> StagedShares:
    """Run studies until they are decided. `leads` are the true ones of `real`, by control."""
    first = Stage.first(seeds=3, worlds=32)
    outcomes = []
    for study in range(studies):
        stage, cost, played = first, 0, {}
        while stage:
            arms = ARMS if stage.has_controls else (REAL.name, BASELINE.name)
            players = {arm: _drawn_so_far(study, arm, stage, luck) for arm in arms}
            evidence = Evidence(with_leads(players, leads), margin=margin, claims=stage.claims)
            for run in itertools.product(arms, range(stage.seeds)):
                if run not in played:
                    cost += first.worlds  # its training
                if played.get(run) != stage.worlds:
                    cost += stage.worlds  # all its episodes, since an evaluation is never extended
                played[run] = stage.worlds
            stage = next_stage(stage, evidence, first)
        low, high = evidence.leads[BASELINE.name].interval
        word = evidence.verdict.word
        outcomes.append([low <= leads.get(BASELINE.name, 0) <= high, word == GAIN, word == NO_USEFUL_GAIN, cost])
    covered, gains, noes, cost = np.mean(outcomes, axis=0).tolist()
    return StagedShares(covered, gains, noes, cost / _fixed_cost(first.size, margin, luck))


def _drawn_so_far(study: int, arm: str, stage: Stage, luck: Luck) -> Returns:
    """A later stage has the same luck in the seeds and worlds that an earlier one had."""

    def normal(source: int, spread: float, size: int, seed: int = 0) -> np.ndarray:
        return np.random.default_rng([study, ARMS.index(arm), source, seed]).normal(0, spread, size)

    episodes = np.array([normal(0, luck.episode, stage.worlds, seed) for seed in range(stage.seeds)])
    return Returns.of_seeds(episodes + normal(1, luck.world, stage.worlds) + normal(2, luck.seed, stage.seeds)[:, None])


def _fixed_cost(first: Size, margin: float, luck: Luck) -> float:
    """The fixed study is given the true noise, which a real one would have to guess."""
    spreads = {(1,): luck.seed, (2,): luck.world, (1, 2): luck.episode}
    noise = Noise(first, {axes: np.full(len(CONTROLS), 2 * spread**2) for axes, spread in spreads.items()})
    sizes = sorted(larger_sizes(first), key=lambda size: size.cost(first.worlds))
    cheapest = next(size for size in sizes if noise.detectable_effect(size, power=STAGED_POWER) <= margin)
    return len(ARMS) * cheapest.cost(first.worlds)


FIXED_DESIGNS = (
    *(Design(seeds=seeds) for seeds in (2, 3, 10)),
    *(Design(datasets=datasets) for datasets in (2, 3, 5)),
    Design(texts=16),
    Design(texts=16, texts_per_episode=8),
    Design(texts=96, texts_per_episode=6),
    Design(datasets=3, texts=16),
)


def coverage(_: object = None, studies: int = 1000) -> None:
    """Print the tables of fixed designs, of sweeps, and of studies in stages."""
    print_fixed_designs(studies)
    print_sweeps(studies // 4)
    print_stages(studies // 2)


def print_fixed_designs(studies: int) -> None:
    """Print the worst of each share, over each source of luck in turn as the largest."""
    rows = []
    for design in FIXED_DESIGNS:
        covered, gains, noes, widths = np.transpose(
            [simulate(design, LARGEST[name], studies) for name in design.sources]
        )
        power = power_found(design, replace(MEASURED, text=0.3), studies // 2)
        shares = (covered.min(), covered.max(), gains.max(), noes.max())
        rows.append((str(design), *(f"{share:.1%}" for share in shares), f"{widths.max():.2f}", f"{power:.0%}"))
    print(table(("design", "least covered", "most", "false gains", "false noes", "width", "power"), rows), flush=True)


def print_sweeps(studies: int) -> None:
    """Print the same for sweeps."""
    design = Design(datasets=3)
    sweeps = np.array([simulate_sweep(4, design, LARGEST[name], studies) for name in design.sources])
    print(f"\nSweeps of 4 values, with {design}: {SweepShares(sweeps[:, 0].min(), *sweeps[:, 1:].max(axis=0))}\n")


def print_stages(studies: int) -> None:
    """Print how studies in stages end, for each truth and each kind of noise."""
    margin, rows = 0.3, []
    truths = {
        "no gain": {},
        "half the margin": dict.fromkeys(CONTROLS, margin / 2),
        "the margin": dict.fromkeys(CONTROLS, margin),
        "a gain over all but lexical": dict.fromkeys(CONTROLS.keys() - {"lexical"}, FAR),
    }
    lucks = {"measured": MEASURED, "episode": LARGEST["episode"], "world": Luck(world=1), "seed": LARGEST["seed"]}
    for (truth, leads), (name, luck) in itertools.product(truths.items(), lucks.items()):
        *shares, cost = simulate_stages(leads, margin, luck, studies)
        rows.append((truth, name, *(f"{share:.1%}" for share in shares), f"{cost:.2f}"))
    print(table(("truth", "noise", "covered", "gain", "no useful gain", "cost"), rows))
