"""`summary.json`: every number that the report shows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ops.evaluation.comparison import Claims, Returns, difference_of, mean_of
from ops.evaluation.power import Noise, Size
from ops.evaluation.results import ByPlayer, Results
from ops.evaluation.settings import CURVE, REFERENCES, UNCHANGED
from ops.policies.arms import ARMS, BASELINE, CONTROLS, ONLINE, REAL, arm_of
from ops.report.settings import DEFINITE, ReportRecipe
from ops.report.verdict import Evidence, Players, answer, family_of
from resources.store.artifact import Artifact
from resources.store.tables import read_table

_COMPARISONS = (
    *((REAL.name, control) for control in CONTROLS),
    *((arm, BASELINE.name) for arm in ARMS if arm not in (REAL.name, BASELINE.name)),
)


def players_of(results: ByPlayer) -> dict[str, Returns]:
    """Describe the returns of one experiment of the main study."""
    return {
        player: Returns.of(player, by_seed, is_one_policy=player in REFERENCES) for player, by_seed in results.items()
    }


def summarise(results: ByPlayer, recipe: ReportRecipe) -> dict[str, Any]:
    """Give the verdict and each player's measures, from the evaluations that the verdict is about."""
    players = players_of(results)
    arms, references = {}, {}
    for player, by_seed in results.items():
        episodes = Results.pool(list(by_seed.values()))
        row = episodes.measures() | {"achievements": episodes.achievement_rates} | mean_of(players[player]).as_json()
        if player in REFERENCES:
            references[player] = row
        else:
            arms[player] = row | {"seeds": list(by_seed)}
    conclusion = conclude(players, recipe, Claims(stage=recipe.stage), covered=["training", "the evaluation worlds"])
    return conclusion | {"arms": arms, "references": references}


def conclude(players: Players, recipe: ReportRecipe, claims: Claims, covered: Sequence[str]) -> dict[str, Any]:
    """Give the verdict with its evidence. `covered` names the luck that the players' returns were drawn with."""
    family = family_of(players)
    evidence = Evidence(players, family, recipe.margin, claims)
    conclusion = _of_family(evidence)
    if family:
        conclusion["explanation"] = f"This is about agents that learned by playing. {conclusion['explanation']}"
        conclusion["offline"] = _of_family(Evidence(players, "", recipe.margin, claims))
    return conclusion | {
        "margin": recipe.margin,
        "confidence": claims.confidence,
        "scope": _scope(evidence, recipe, covered),
        "differences": _differences(players, claims),
    }


def _of_family(evidence: Evidence) -> dict[str, Any]:
    controls = {}
    for name, control in CONTROLS.items():
        lead = evidence.leads.get(name)
        controls[name] = {
            "question": control.question,
            "answer": answer(lead),
            "mean": lead.mean if lead else None,
            "interval": lead.interval if lead else None,
        }
    return {
        "verdict": evidence.verdict.word,
        "explanation": evidence.verdict.explanation,
        "largest_gain": evidence.largest_gain,
        "unseen_texts": _unseen_texts(evidence),
        "controls": controls,
        **_power(evidence),
    }


def _unseen_texts(evidence: Evidence) -> int:
    over_baseline = evidence.differences.get(BASELINE.name)
    return over_baseline.unseen_texts if over_baseline else 0


def _power(evidence: Evidence) -> dict[str, Any]:
    """Say what this study would find, what larger ones would, and how large a one the margin needs."""
    if not evidence.leads or not all(lead.interval for lead in evidence.leads.values()):
        return {"detectable_effect": None, "larger_studies": [], "margin_needs": None}
    noise = Noise.of(list(evidence.differences.values()))
    size, confidence = noise.measured, evidence.claims.confidence
    larger_studies: list[dict[str, Any]] = []
    if size.datasets == 1:
        doubled = {"episodes": Size(1, size.seeds, 2 * size.worlds), "seeds": Size(1, 2 * size.seeds, size.worlds)}
        for more, larger in doubled.items():
            effect = noise.detectable_effect(larger, confidence)
            larger_studies.append({"more": more, **_size_as_json(larger), "detectable_effect": effect})
        larger_studies.sort(key=lambda study: study["detectable_effect"])
    needed = None
    if evidence.margin is not None and evidence.has_intervals and evidence.verdict.word not in DEFINITE:
        over_baseline = Noise.of([evidence.differences[BASELINE.name]])  # which alone can rule the margin out
        needed = over_baseline.cheapest_size_for(evidence.margin, confidence)
    return {
        "detectable_effect": noise.detectable_effect(size, confidence),
        "larger_studies": larger_studies,
        "margin_needs": _size_as_json(needed) if needed else None,
    }


def _size_as_json(size: Size) -> dict[str, int]:
    return {"datasets": size.datasets, "seeds": size.seeds, "episodes": size.worlds}


def _scope(evidence: Evidence, recipe: ReportRecipe, covered: Sequence[str]) -> str:
    sources = list(covered)
    if texts := _unseen_texts(evidence):
        sources.append(f"the {texts:,} texts that training never showed" if texts > 1 else "the one unseen text")
    luck = f"{', of '.join(sources[:-1])} and of {sources[-1]}"
    datasets = max(len(returns.datasets) for returns in evidence.players.values())

    sentences = []
    if recipe.verdict_under:
        sentences.append(f"The verdict is about play under the condition {recipe.verdict_under}.")
    if datasets > 1:
        sentences.append(f"This pools {datasets} datasets, and covers the luck of {luck}.")
        if all(len(returns.seeds or ()) < 2 for returns in evidence.players.values()):
            sentences.append("It takes as given the one training seed's starting weights.")
    else:
        sentences.append(f"This covers the luck of {luck}, on this one dataset.")

    claims, reasons = evidence.claims, []
    if claims.count > 1:
        reasons.append(f"being one of {claims.count} verdicts")
    if claims.stage:
        reasons.append(f"looking at each stage, of which this is number {claims.stage}")
    if reasons:
        sentences.append(
            f"Differences have {100 * claims.confidence:.4g}% intervals, to allow for {' and '.join(reasons)}."
        )
    return " ".join(sentences)


def _differences(players: Players, claims: Claims) -> dict[str, dict[str, Any]]:
    online = [(ONLINE + arm, ONLINE + control) for arm, control in _COMPARISONS]
    against_offline = [(player, arm_of(player)) for player in players if player.startswith(ONLINE)]
    return {
        f"{arm} - {control}": difference_of(players[arm], players[control], claims).as_json()
        for arm, control in (*_COMPARISONS, *online, *against_offline)
        if arm in players and control in players
    }


def side_by_side(by_condition: Mapping[str, ByPlayer]) -> dict[str, dict[str, Any]]:
    """Give each player's return under each condition, with its `change` from the same policies unchanged."""
    unchanged = players_of(by_condition[UNCHANGED])
    rows: dict[str, dict[str, Any]] = defaultdict(dict)
    for condition, results in by_condition.items():
        for player, returns in players_of(results).items():
            change = None if condition == UNCHANGED else difference_of(returns, unchanged[player]).as_json()
            rows[condition][player] = mean_of(returns).as_json() | {"change": change}
    return dict(rows)


def mean_curves(curves: Sequence[Artifact]) -> dict[str, list[dict[str, Any]]]:
    """Give each player's mean return at each evaluated step of training, with its interval."""
    by_step: dict[str, dict[int, dict[int, Results]]] = defaultdict(lambda: defaultdict(dict))
    for curve in curves:
        settings = curve.manifest.settings
        for (step,), episodes in read_table(curve, CURVE).sort("step", "world").group_by("step", maintain_order=True):
            by_step[settings["player"]][step][settings["training_seed"]] = Results(episodes)
    points = defaultdict(list)
    for player, steps in by_step.items():
        for step, by_seed in steps.items():
            returns = Returns.of(player, by_seed, is_one_policy=player in REFERENCES)
            points[player].append({"step": step, **mean_of(returns).as_json()})
    return dict(points)
