"""`craftline run --until-decided` builds a study stage by stage, until its verdict is definite.

`ops.report.stages` chooses how large each stage is. This turns a stage into an experiment, and keeps to the budget.

The *verdict* says whether the agent that reads the model's hidden states, `real`, does better than the others. Each
agent compared is an *arm*. A *control* is an arm that tests another explanation for a gain, and `baseline`, which has
no model, is the first. A *stage* fixes the number of training seeds, the number of evaluation episodes (*worlds*), and
whether the other controls run. A *player* is an arm's name after the prefix of its *family*, which is `online_` for the
arms that PPO trains, and otherwise empty.
"""

import itertools
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from assets.main.partitions import evaluated_policies
from assets.planner.selection import Selection
from assets.planner.status import AssetState
from assets.settings import Experiment
from ops.evaluation.settings import STEERING
from ops.policies.arms import BASELINE, CONTROLS, REAL
from ops.report.settings import DEFINITE
from ops.report.stages import MOST_STAGES, Stage, next_stage
from ops.report.verdict import DECISIVE_CONTROLS, Evidence, judged_family
from pipeline.commands.entries import entry_of
from pipeline.commands.run import Decision, Result, StageOutcome, build_selection, materialize
from pipeline.experiments import ExperimentLike, as_experiment
from resources.errors import BadInput
from resources.home.layout import Home
from resources.models import spending
from resources.runtime.progress import format_duration, say
from resources.store.artifact import Artifact

log = logging.getLogger(__name__)

_SECONDS_PER_UNIT = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_AMOUNT_OF_TIME = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([dhms])(?:ays?|ours?|in(?:ute)?s?|ec(?:ond)?s?)? *")

_POLICY_ASSETS = ("awr_policy", "online_policy")
_EVALUATION_ASSETS = ("evaluation", "evaluation_condition", STEERING)


@spending.one_command()
def run_until_decided(
    experiment: ExperimentLike, home: Path | str | None = None, *, budget: str | None = None
) -> Result:
    """Add seeds and worlds until the verdict is definite, or until the next stage would overrun `budget`.

    A budget such as `"2h"` is for the time of all the study's steps, whenever they were built. The result is that of
    the last stage, and its `decision` tells of them all.
    """
    experiment = as_experiment(experiment, home)
    budget_seconds = None if budget is None else _parse_budget(budget)
    first_stage = first_stage_of(experiment)
    if experiment.evaluation.margin is None:
        log.warning('Without evaluation.margin, "no" is never definite. Set it to the smallest gain worth having.')

    stage = first_stage
    outcomes = []
    first_states: dict[Path, AssetState] = {}  # of each artifact, in the first stage that had it
    while True:
        staged = at_stage(experiment, stage)
        states = _build_evidence(staged, home).assets
        first_states = {state.path: state for state in states if state.path} | first_states

        players = entry_of(staged, states).judged_players
        evidence = Evidence(players, judged_family(players), experiment.evaluation.margin, stage.claims)
        outcome = _outcome_of(stage, evidence)
        outcomes.append(outcome)
        say(outcome.line)

        following = next_stage(stage, evidence, first_stage)
        if following is None:
            ending = _why_it_ends(stage, evidence)
            break
        spent_seconds = _build_seconds(first_states.values())
        expected_seconds = _expected_seconds(states, stage, following, experiment)
        if budget_seconds is not None and spent_seconds + expected_seconds > budget_seconds:
            ending = (
                f"Not decided. The study's steps have taken {format_duration(spent_seconds)}, and the next stage "
                f"would take about {format_duration(expected_seconds)}. Raise --budget to go on."
            )
            break
        stage = following

    result = materialize(staged, home)
    decision = Decision(evidence.verdict.word in DEFINITE, ending, outcomes, overrides_of(staged, experiment))
    return replace(result, assets=_crediting_earlier_stages(result.assets, first_states), decision=decision)


def _crediting_earlier_stages(
    states: Iterable[AssetState], first_states: Mapping[Path, AssetState]
) -> tuple[AssetState, ...]:
    """Show as built whatever a stage of this command built, though the last run of all only reused it."""
    credited = []
    for state in states:
        first_state = first_states.get(state.path) if state.path else None
        credited.append(first_state if first_state and first_state.state == "built" else state)
    return tuple(credited)


def _parse_budget(budget: str) -> float:
    """Return the seconds in a time such as "1h30m" or "45 minutes"."""
    typed = str(budget).strip().lower()
    seconds = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in _AMOUNT_OF_TIME.findall(typed))
    left_over = _AMOUNT_OF_TIME.sub("", typed)
    if left_over or seconds <= 0:
        raise BadInput(f"--budget is {budget!r}. Write a time such as 2h, 45m or 1h30m.", field="budget")
    return seconds


def first_stage_of(experiment: Experiment) -> Stage:
    """Return the first stage, or refuse an experiment that no number of stages could decide."""
    experiment.require_main_study("Only the main study has --until-decided.")
    if experiment.sweep:
        key = next(iter(experiment.sweep))
        problem = f"--until-decided takes one experiment, and this sweeps {key}. Fix each swept key with --set."
        raise BadInput(problem, field="sweep")
    if experiment.evaluation.stage is not None:
        raise BadInput("--until-decided sets evaluation.stage itself. Leave it out.", field="evaluation.stage")

    arms = _judged_arms(experiment)
    has_a_decisive_control = any(control in arms for control in DECISIVE_CONTROLS)
    if REAL.name not in arms or BASELINE.name not in arms or not has_a_decisive_control:
        key = "online.arms" if experiment.online.arms else "awr.arms"
        needed = f"real, baseline, and {' or '.join(DECISIVE_CONTROLS)}"
        raise BadInput(f"--until-decided needs {needed} in {key}. Add what it lacks.", field=key)
    worlds = experiment.steering.worlds if experiment.steering.behaviours else experiment.evaluation.episodes
    return Stage.first(len(experiment.awr.seeds), worlds)


def _judged_arms(experiment: Experiment) -> Sequence[str]:
    """Return the arms that the verdict is about: the online ones if there are any, and else the offline ones."""
    return experiment.online.arms or experiment.awr.arms


def at_stage(experiment: Experiment, stage: Stage) -> Experiment:
    """Return the experiment with a stage's seeds, worlds and arms."""
    stated_seeds = experiment.awr.seeds
    unused_seeds = (seed for seed in itertools.count() if seed not in stated_seeds)
    seeds = (*stated_seeds, *itertools.islice(unused_seeds, stage.seeds - len(stated_seeds)))

    awr = experiment.awr.model_copy(update={"seeds": seeds, "arms": _arms_at(experiment.awr.arms, stage)})
    online = experiment.online.model_copy(update={"arms": _arms_at(experiment.online.arms, stage)})
    evaluation = experiment.evaluation.model_copy(update={"stage": stage.number})
    steering = experiment.steering
    if steering.behaviours:
        steering = steering.model_copy(update={"worlds": stage.worlds})
    else:
        evaluation = evaluation.model_copy(update={"episodes": stage.worlds})
    staged = experiment.model_copy(
        update={"awr": awr, "online": online, "evaluation": evaluation, "steering": steering}
    )

    if evaluation.video not in ("none", *evaluated_policies(staged)):  # its player may be a control that has not run
        staged = staged.model_copy(update={"evaluation": evaluation.model_copy(update={"video": "auto"})})
    overrides = (*experiment.source.overrides, *overrides_of(staged, experiment))
    return staged.with_source(replace(experiment.source, overrides=overrides, planned={}))


def _arms_at(arms: Sequence[str], stage: Stage) -> tuple[str, ...]:
    """Leave out the controls other than the baseline, until the stage has them. Arms without `real` stay whole."""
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
    if staged.steering.behaviours:
        overrides.append(f"steering.worlds={staged.steering.worlds}")
    if staged.online.arms:
        overrides.append(f"online.arms=[{','.join(staged.online.arms)}]")
    if staged.evaluation.video != stated.evaluation.video:
        overrides.append(f"evaluation.video={staged.evaluation.video}")
    return overrides


def _build_evidence(staged: Experiment, home: Path | str | None) -> Result:
    """Build only the evaluations that the verdict rests on. The rest of the report waits for the last stage."""
    family = judged_family(evaluated_policies(staged))
    players = [family + arm for arm in _judged_arms(staged) if arm == REAL.name or arm in CONTROLS]
    condition = staged.evaluation.verdict_under
    if staged.steering.behaviours:
        selection = Selection([STEERING], ",".join(players))
    elif condition:
        selection = Selection(["evaluation_condition"], ",".join(f"{player}/{condition}" for player in players))
    else:
        selection = Selection(["evaluation"], ",".join(players))
    return build_selection(staged, Home.at(home), None, selection, is_kept=False)  # the last stage alone is the run


def _outcome_of(stage: Stage, evidence: Evidence) -> StageOutcome:
    arms = [REAL.name, *evidence.leads]
    verdict = evidence.verdict.word
    line = (
        f"Stage {stage.number}: {len(arms)} arms, {stage.seeds} seeds, {stage.worlds} worlds. "
        f"real - baseline is {evidence.leads[BASELINE.name].in_words()}: {verdict}."
    )
    return StageOutcome(
        number=stage.number,
        arms=arms,
        seeds=stage.seeds,
        episodes=stage.worlds,
        verdict=verdict,
        largest_gain=evidence.largest_gain,
        line=line,
    )


def _why_it_ends(stage: Stage, evidence: Evidence) -> str:
    """Explain why no stage follows this one, where the budget is not the reason."""
    if evidence.verdict.word in DEFINITE:
        return f"Decided at stage {stage.number}."
    if not evidence.is_enough_for_a_verdict:
        return f"Not decided. {evidence.verdict.explanation}"
    if stage.number == MOST_STAGES:
        return f"Not decided after {MOST_STAGES} stages. Set a larger evaluation.margin."
    return (
        "Not decided, and more seeds or worlds would hardly help. Add unseen texts, or set a larger evaluation.margin."
    )


def _build_seconds(states: Iterable[AssetState], assets: Sequence[str] | None = None) -> float:
    """Add up the time that these artifacts took to build, or only those of `assets`, as their manifests record it."""
    paths = [state.path for state in states if state.path and (assets is None or state.asset in assets)]
    return sum(Artifact.open(path).manifest.timings.seconds for path in paths)


def _expected_seconds(states: Sequence[AssetState], stage: Stage, following: Stage, experiment: Experiment) -> float:
    """Scale the time of this stage's policies and evaluations to those that the following stage adds."""
    training_seconds = _build_seconds(states, _POLICY_ASSETS)
    playing_seconds = _build_seconds(states, _EVALUATION_ASSETS)

    if following.has_controls and not stage.has_controls:
        arms = _judged_arms(experiment)
        added_controls = len(arms) - len(_arms_at(arms, stage))
        labelling_seconds = _build_seconds(states, ["hidden_states"]) if "untrained" in arms else 0
        # So far two arms have run: `real` and the baseline.
        return added_controls / 2 * (training_seconds + playing_seconds) + labelling_seconds

    # With more worlds, the earlier seeds play again too.
    added_seeds = following.seeds - stage.seeds
    playing_seeds = following.seeds if following.worlds > stage.worlds else added_seeds
    playing = playing_seconds * playing_seeds * following.worlds / stage.worlds
    return (training_seconds * added_seeds + playing) / stage.seeds
