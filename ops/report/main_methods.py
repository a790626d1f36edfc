"""The main study is described here for a paper's methods section: its data, labels, agents, evaluation and statistics.

A *label* is a vector that a model, the *labeller*, gives for one step. An *arm* is one of the agents compared: `real`
reads the labels, and a *control* gets a stand-in or nothing. A *world* is a numbered start of the game, and a
*condition* is a change that policies meet only in evaluation. A *seed group* is a plain experiment, or those variants
of a sweep that differ in `seed` alone, and which are pooled.
"""

from collections.abc import Sequence

from ops.display.names import DisplayNames
from ops.display.prose import Paragraph, Part
from ops.display.text import counted, format_confidence, listed
from ops.evaluation.comparison import ONE_CLAIM
from ops.llm.labels.settings import LEXICAL_BACKEND
from ops.policies.arms import ARMS, BASELINE, REAL
from ops.report.citations import AWR, IQL, PPO
from ops.report.conditions import conditions_in_words
from ops.report.methods import Facts, intervals_sentence
from ops.report.paper_table import evidence_of
from ops.report.sweep import SeedGroup
from ops.report.verdict import DECISIVE_CONTROLS, Evidence, judged_family
from resources import plugins

_INPUTS = {"text": "a prompt about the scene", "image": "the game's frame", "both": "a prompt with the game's frame"}
_ADVANTAGES: dict[str, list[Part]] = {
    "monte_carlo": ["Monte Carlo returns"],
    "td_lambda": ["TD(λ) returns"],
    "iql": ["an IQL critic", IQL],
}


def paragraphs(facts: Facts, names: DisplayNames) -> list[Paragraph]:
    """Describe the data, agents and evaluation of one experiment, or of one variant of a sweep."""
    return [
        Paragraph("Data", [*facts.game(), *_dataset(facts), *_labels(facts)]),
        Paragraph("Agents", [*_offline_training(facts, names), *_online_training(facts, names), _arms(facts, names)]),
        Paragraph("Evaluation", _evaluation(facts, names)),
    ]


def _dataset(facts: Facts) -> list[Part]:
    settings = facts.settings
    parts: list[Part] = []
    if "dataset.played_by" in settings:
        steps = counted(settings["dataset.shards"] * settings["dataset.steps_per_shard"], "step")
        parts += [f"The dataset has {steps} played by ", *_teacher(facts), ". "]
    if "dataset.imported" in settings:
        verb = "also has" if parts else "is"
        parts.append(f"The dataset {verb} the imported play of {facts.text('dataset.imported')}. ")
    if settings.get("returns.reward", "game") != "game":
        parts.append(f"Its rewards were learned from comparisons, by {settings['returns.reward']}. ")
    return parts


def _teacher(facts: Facts) -> list[Part]:
    """Continue "played by"."""
    played_by = facts.settings["dataset.played_by"]
    if played_by == "player":
        return [facts.model("player")]
    if played_by == "skills":
        return ["a chain of skills, each trained by PPO", PPO]
    if "ppo.checkpoint" in facts.settings:
        return ["an imported agent"]
    if facts.settings["dataset.checkpoints"] == "spread":
        return ["snapshots of a PPO agent", PPO, f" from along {facts.steps_played('ppo')} of training"]
    return ["a PPO agent", PPO, f" that was trained for {facts.steps_played('ppo')}"]


def _labels(facts: Facts) -> list[Part]:
    settings = facts.settings
    if "labeller.every" not in settings:
        return []
    every = "At every step" if settings["labeller.every"] == 1 else f"Every {facts.text('labeller.every')} steps"
    shown = _INPUTS[settings["labeller.inputs"]]
    if settings["labeller.future"]:
        shown = f"a prompt written with {counted(settings['labeller.future'], 'later step')} in view (none in play)"
    if "labeller.writer.model" in settings:
        shown = f"the reply of {facts.model('labeller.writer')} to {shown}"

    parts: list[Part] = [f"{every}, {_reading(facts, shown)}. "]
    if "dataset.keep_labels" in settings:
        parts.append("Imported steps kept the labels that came with them. ")
    return parts


def _reading(facts: Facts, shown: str) -> str:
    """Say what read the prompt, and what it gave."""
    settings = facts.settings
    backend = settings.get("labeller.backend", LEXICAL_BACKEND)
    label = f"a label of {facts.text('labeller.width')} values" if "labeller.width" in settings else "a label"
    if plugins.is_pinned(backend):
        model = f" with {facts.model('labeller')}" if "labeller.model" in settings else ""
        return f"a custom labeller, {plugins.attribute_of(backend)}{model}, read {shown} and gave {label}"
    if "labeller.model" not in settings:
        return f"a hash with no model turned {shown} into {label}"

    model = facts.model("labeller")
    if "labeller.random_weights" in settings:
        model += " with random weights"
    if "labeller.generate_tokens" in settings:
        shown += f", wrote up to {counted(settings['labeller.generate_tokens'], 'token')},"
    if "labeller.layer" in settings:
        label += f" from layer {settings['labeller.layer']}"
    return f"{model} read {shown} and gave {label}"


def _offline_training(facts: Facts, names: DisplayNames) -> list[Part]:
    settings = facts.settings
    critic = settings.get("awr.critic", "none")
    learner: list[Part]
    if "awr.learner" in settings:
        learner = [f"a custom learner, {plugins.attribute_of(settings['awr.learner'])}"]
    elif critic == "none":
        learner = ["behaviour cloning"]
    else:
        learner = ["advantage-weighted regression", AWR, " with ", *_ADVANTAGES[critic]]

    steps = counted(settings["awr.steps"], "gradient step")
    if settings.get("awr.early_stopping"):
        steps = f"up to {steps}"
    data = ""
    if settings["awr.best_share"] < 1:
        data = f" on the best {100 * settings['awr.best_share']:g}% of episodes"
    seeds = counted(len(settings["awr.seeds"]), "seed")
    subject = "Each arm was"
    if "online.arms" in settings:
        subject = f"The offline arms ({', '.join(map(names.of, settings['awr.arms']))}) were"
    parts = [f"{subject} trained offline by ", *learner, f", for {steps}{data}, with {seeds}. "]

    cloning_arms = [names.of(arm) for arm in settings["awr.arms"] if not ARMS[arm].is_weighted]
    if cloning_arms and (critic != "none" or "awr.learner" in settings):
        parts.append(f"The exception is {listed(cloning_arms)}, which was trained by behaviour cloning. ")
    return parts


def _online_training(facts: Facts, names: DisplayNames) -> list[Part]:
    if "online.arms" not in facts.settings:
        return []
    start = "from scratch" if facts.settings["online.start"] == "scratch" else "from an offline policy"
    arms = ", ".join(map(names.of, facts.settings["online.arms"]))
    return [f"The online arms ({arms}) were trained by PPO", PPO, f" for {facts.steps_played('online')}, {start}. "]


def _arms(facts: Facts, names: DisplayNames) -> str:
    arms = dict.fromkeys([*facts.settings["awr.arms"], *facts.settings.get("online.arms", ())])
    descriptions = [f"{names.of(arm)}, {ARMS[arm].description}" for arm in arms]
    return f"Arms differ in what they are given: {'; '.join(descriptions)}."


def _evaluation(facts: Facts, names: DisplayNames) -> list[Part]:
    settings = facts.settings
    parts: list[Part] = [
        f"Each policy played one episode in each of the same {counted(settings['evaluation.episodes'], 'world')}, "
        f"with {settings['evaluation.actions']} actions, for at most {facts.text('evaluation.max_steps')} steps. "
    ]
    if "player.model" in settings:
        parts.append(f"As {names.of('llm')}, {facts.model('player')} chose the actions itself. ")

    conditions = [f"{names.of(name)} ({changes})" for name, changes in conditions_in_words(facts.manifests).items()]
    if conditions:
        parts.append(f"Trained policies also played under {listed(conditions)}. ")
    if "evaluation.verdict_under" in settings:
        parts.append(f"The returns that we report are under {names.of(settings['evaluation.verdict_under'])}. ")

    if "steering.behaviours" in settings:
        behaviours = counted(len(settings["steering.behaviours"]), "behaviour")
        parts.append(
            f"Each arm was asked for each of {behaviours} in {counted(settings['steering.worlds'], 'world')}, with "
            f"the {settings['steering.split']} wordings, and had {counted(settings['steering.steps'], 'step')}. "
            "A behaviour's lift is how much more often it happens when it is asked for than when another is. "
            "The verdict is about the mean lift."
        )
    return parts


def statistics_paragraph(seed_groups: Sequence[SeedGroup], names: DisplayNames) -> Paragraph:
    """Say how the intervals and the verdict were reached, which depends on the evaluations and not only on settings."""
    return Paragraph("Statistics", _statistics(seed_groups, names))


def _statistics(seed_groups: Sequence[SeedGroup], names: DisplayNames) -> list[Part]:
    seed_group = seed_groups[0]
    evidence = evidence_of(seed_group, len(seed_groups), judged_family(seed_group.judged_players))
    datasets = max(len(returns.datasets) for returns in seed_group.judged_players.values())
    arms = [returns for returns in seed_group.judged_players.values() if not returns.is_one_policy]
    if not any(returns.allows_an_interval for returns in arms):
        return ["With one training seed or one world, the arms have no intervals, and there is no verdict."]

    pooled = "datasets" if seed_group.redrawn_by_seed else "runs on one dataset"
    axes = f"{pooled}, training seeds and worlds" if datasets > 1 else "training seeds and worlds"
    parts: list[Part] = [intervals_sentence(format_confidence(ONE_CLAIM.confidence), axes)]
    if datasets > 1:
        parts.append(f"They pool {datasets} {pooled}. ")
    else:
        parts.append("The dataset is taken as given. ")

    over_baseline = evidence.differences.get(BASELINE.name)
    if over_baseline and over_baseline.unseen_text_count:
        parts.append(f"The variance of {counted(over_baseline.unseen_text_count, 'unseen text')} is added. ")
    return [*parts, _widening(evidence), _rule(evidence, names)]


def _widening(evidence: Evidence) -> str:
    claims = evidence.claims
    reasons = []
    if claims.count > 1:
        reasons.append(f"{claims.count} verdicts (Bonferroni)")
    if claims.stage:
        reasons.append(f"a look at the data after each stage, of which this is number {claims.stage}")
    if not reasons:
        return ""
    return f"Differences have {format_confidence(claims.confidence)} intervals, to allow for {listed(reasons)}. "


def _rule(evidence: Evidence, names: DisplayNames) -> str:
    if not evidence.is_enough_for_a_verdict:
        return "The data gives no verdict."
    decisive = " or ".join(map(names.of, DECISIVE_CONTROLS))
    rule = f"A gain needs {names.of(REAL.name)} to beat every control that ran, with {decisive} among them."
    if evidence.margin is not None:
        rule += f" One that is surely below {evidence.margin:g} is not useful."
    return rule
