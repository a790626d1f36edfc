"""`craftline run --until-decided`: building a study stage by stage, until its verdict is definite."""

import itertools
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from assets.main.partitions import evaluated
from assets.planner.status import AssetState
from assets.settings import Experiment
from ops.policies.arms import BASELINE, CONTROLS, REAL
from ops.report.settings import DEFINITE
from ops.report.stages import MOST_STAGES, Stage, next_stage
from ops.report.verdict import DECISIVE, Evidence, family_of
from pipeline.commands.entries import entry_of
from pipeline.commands.run import Decision, Result, StageOutcome, materialize
from resources.errors import BadInput
from resources.runtime.progress import duration, say
from resources.store.artifact import Artifact

log = logging.getLogger(__name__)

_SECONDS_IN = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([dhms])(?:ays?|ours?|in(?:ute)?s?|ec(?:ond)?s?)? *")
_POLICIES, _EVALUATIONS = ("awr_policy", "online_policy"), ("evaluation", "evaluation_condition")


def run_until_decided(experiment: Experiment, home: Path | str | None = None, *, budget: str | None = None) -> Result:
    """Add seeds and worlds until the verdict is definite, or until the next stage would overrun `budget`.

    A budget such as `"2h"` is for the time of all the study's steps, whenever they were built. The result is that of
    the last stage, and its `decision` tells of them all.
    """
    allowed_seconds = _seconds_in(budget) if budget is not None else None
    first = first_stage_of(experiment)
    if experiment.evaluation.margin is None:
        log.warning('Without evaluation.margin, "no" is never definite. Set it to the smallest gain worth having.')

    stage, outcomes = first, []
    steps: dict[Path, AssetState] = {}
    while True:
        staged = at_stage(experiment, stage)
        result = _build_evidence(staged, home)
        steps = {state.path: state for state in result.assets if state.path} | steps
        players = entry_of(staged, result.assets).players
        evidence = Evidence(players, family_of(players), experiment.evaluation.margin, stage.claims)
        outcomes.append(_outcome(stage, evidence))
        say(outcomes[-1].line)
        following = next_stage(stage, evidence, first)
        if following is None:
            ending = _why_it_ends(stage, evidence)
            break
        spent = _seconds_of(steps.values())
        expected = _expected_seconds(result.assets, stage, following, experiment)
        if allowed_seconds is not None and spent + expected > allowed_seconds:
            ending = (
                f"Not decided. The study's steps have taken {duration(spent)}, and the next stage would take about "
                f"{duration(expected)}. Raise --budget to go on."
            )
            break
        stage = following

    result = materialize(staged, home)
    built = {path for path, state in steps.items() if state.state == "built"}
    states = tuple(steps[state.path] if state.path in built else state for state in result.assets)
    decision = Decision(evidence.verdict.word in DEFINITE, ending, outcomes, overrides_of(staged, experiment))
    return replace(result, assets=states, decision=decision)


def _seconds_in(budget: str) -> float:
    typed = str(budget).strip().lower()
    seconds = sum(float(amount) * _SECONDS_IN[unit] for amount, unit in _AMOUNT.findall(typed))
    if _AMOUNT.sub("", typed) or seconds <= 0:
        raise BadInput(f"--budget is {budget!r}. Write a time such as 2h, 45m or 1h30m.", field="budget")
    return seconds


def first_stage_of(experiment: Experiment) -> Stage:
    """Give the first stage, or refuse an experiment that no number of stages could decide."""
    experiment.require_main_study("Only the main study has --until-decided.")
    if experiment.sweep:
        key = next(iter(experiment.sweep))
        problem = f"--until-decided takes one experiment, and this sweeps {key}. Fix each swept key with --set."
        raise BadInput(problem, field="sweep")
    if experiment.evaluation.stage is not None:
        raise BadInput("--until-decided sets evaluation.stage itself. Leave it out.", field="evaluation.stage")
    key, arms = ("online.arms", experiment.online.arms) if experiment.online.arms else ("awr.arms", experiment.awr.arms)
    if not {REAL.name, BASELINE.name} <= set(arms) or not set(DECISIVE) & set(arms):
        problem = f"--until-decided needs real, baseline, and {' or '.join(DECISIVE)} in {key}. Add what it lacks."
        raise BadInput(problem, field=key)
    return Stage.first(len(experiment.awr.seeds), experiment.evaluation.episodes)


def at_stage(experiment: Experiment, stage: Stage) -> Experiment:
    """Give the experiment with a stage's seeds, worlds and arms."""
    own_seeds = experiment.awr.seeds
    more_seeds = (seed for seed in itertools.count() if seed not in own_seeds)
    seeds = (*own_seeds, *itertools.islice(more_seeds, stage.seeds - len(own_seeds)))
    awr = experiment.awr.model_copy(update={"seeds": seeds, "arms": _arms_at(experiment.awr.arms, stage)})
    online = experiment.online.model_copy(update={"arms": _arms_at(experiment.online.arms, stage)})
    evaluation = experiment.evaluation.model_copy(update={"episodes": stage.worlds, "stage": stage.number})
    staged = experiment.model_copy(update={"awr": awr, "online": online, "evaluation": evaluation})
    if evaluation.video not in ("none", *evaluated(staged)):  # its player may be a control that has not run
        staged = staged.model_copy(update={"evaluation": evaluation.model_copy(update={"video": "auto"})})
    return staged.read_from(replace(experiment.source, is_overridden=True))


def _arms_at(arms: Sequence[str], stage: Stage) -> tuple[str, ...]:
    if stage.has_controls or REAL.name not in arms:
        return tuple(arms)
    return tuple(arm for arm in arms if arm == BASELINE.name or arm not in CONTROLS)


def overrides_of(staged: Experiment, stated: Experiment) -> list[str]:
    """List the settings that turn the experiment as it was stated into one of its stages."""
    overrides = [
        f"awr.arms=[{','.join(staged.awr.arms)}]",
        f"awr.seeds=[{','.join(map(str, staged.awr.seeds))}]",
        f"evaluation.episodes={staged.evaluation.episodes}",
        f"evaluation.stage={staged.evaluation.stage}",
    ]
    if staged.online.arms:
        overrides.append(f"online.arms=[{','.join(staged.online.arms)}]")
    if staged.evaluation.video != stated.evaluation.video:
        overrides.append(f"evaluation.video={staged.evaluation.video}")
    return overrides


def _build_evidence(staged: Experiment, home: Path | str | None) -> Result:
    """Build only what the verdict rests on. The rest of the report waits for the last stage."""
    family = family_of(evaluated(staged))
    condition = staged.evaluation.verdict_under
    arms = staged.online.arms or staged.awr.arms
    players = [family + arm for arm in arms if arm == REAL.name or arm in CONTROLS]
    if condition:
        partitions = ",".join(f"{player}/{condition}" for player in players)
        return materialize(staged, home, assets=["evaluation_condition"], partitions=partitions)
    return materialize(staged, home, assets=["evaluation"], partitions=",".join(players))


def _outcome(stage: Stage, evidence: Evidence) -> StageOutcome:
    lead = evidence.leads[BASELINE.name]
    arms = [REAL.name, *evidence.leads]
    line = (
        f"Stage {stage.number}: {len(arms)} arms, {stage.seeds} seeds, {stage.worlds} worlds. "
        f"real - baseline is {lead.in_words()}: {evidence.verdict.word}."
    )
    return StageOutcome(
        stage.number, arms, stage.seeds, stage.worlds, evidence.verdict.word, evidence.largest_gain, line
    )


def _why_it_ends(stage: Stage, evidence: Evidence) -> str:
    if evidence.verdict.word in DEFINITE:
        return f"Decided at stage {stage.number}."
    if not evidence.has_intervals:
        return f"Not decided. {evidence.verdict.explanation}"
    if stage.number == MOST_STAGES:
        return f"Not decided after {MOST_STAGES} stages. Set a larger evaluation.margin."
    return (
        "Not decided, and more seeds or worlds would hardly help. Add unseen texts, or set a larger evaluation.margin."
    )


def _seconds_of(states: Iterable[AssetState], assets: Sequence[str] | None = None) -> float:
    paths = [state.path for state in states if state.path and (assets is None or state.asset in assets)]
    return sum(Artifact.open(path).manifest.timings.seconds for path in paths)


def _expected_seconds(states: Sequence[AssetState], stage: Stage, following: Stage, experiment: Experiment) -> float:
    """Scale the time of this stage's policies and evaluations to those that the next one adds."""
    training, playing = _seconds_of(states, _POLICIES), _seconds_of(states, _EVALUATIONS)
    if following.has_controls and not stage.has_controls:
        arms = experiment.online.arms or experiment.awr.arms
        controls = len(arms) - len(_arms_at(arms, stage))
        labelling = _seconds_of(states, ["hidden_states"]) if "untrained" in arms else 0
        return controls / 2 * (training + playing) + labelling
    added_seeds = following.seeds - stage.seeds
    played_seeds = following.seeds if following.worlds > stage.worlds else added_seeds
    return (training * added_seeds + playing * played_seeds * following.worlds / stage.worlds) / stage.seeds
