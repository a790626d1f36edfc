"""Every setting changes the recipes that it should, what is built from those, and nothing else."""

import json
import pkgutil
import re
import typing
from functools import reduce
from types import SimpleNamespace

from assets.experiment.assignments import KEYS
from assets.experiment.sweeps import value_at, variants_of
from assets.planner.plan import make_plan
from assets.planner.sources import with_imports
from assets.registry import RECIPE_TYPES, FullExperiment
from assets.registry import STUDIES as ALL_STUDIES
from ops.display.names import DisplayNames
from ops.envs.craftax.wordings import SHIPPED_WORDINGS
from ops.report.effective_settings import effective_settings
from ops.report.methods import Facts
from ops.studies.skills.settings import SkillTraining
from pipeline import BadInput, load_experiment
from pipeline.experiments import PRESETS
from resources.home.layout import Home, Record
from resources.models.revisions import ModelResolver, ResolvedModel
from tests.helpers import TOYS
from tests.ops.llm.player.test_language_agent import OLD_LINE
from tests.pipeline.commands.old_files import health_labels, real_play, save

EVALUATIONS = "evaluation evaluation_curve video"
UNTRAINED, LEXICAL = "untrained_states untrained_stats", "lexical_states lexical_stats"
REAL = f"hidden_states hidden_stats probes online_policy {EVALUATIONS}"
LABELS = f"{REAL} {UNTRAINED}"
PLAYED = f"ppo_policy trajectories prompts awr_policy online_policy {EVALUATIONS}"
CONTROLS = "skill_control skill_control_evaluation"
RANDOM = "random_skill random_skill_evaluation"
CLIP_FRAMES = "clip_policy clip_states"

# For each study: settings that put the most keys in effect, and the assets whose own recipe or partitions a key
# changes. The longest prefix counts, and a key with none must change nothing.
STUDIES = {
    "smoke": (
        [
            "ppo={bonus: rnd, resets: optimistic}",
            "online={arms: [real], resets: optimistic}",
            "labeller={generate_tokens: 4, temperature: 1}",
            "player={enabled: true, form: harnessed}",
            "evaluation={curve: 2, video: real/0}",
            "awr.critic=iql",
        ],
        {
            "seed": f"ppo_policy trajectories {UNTRAINED} evaluation evaluation_curve",
            "env": PLAYED,
            "ppo": "ppo_policy",
            "dataset": "trajectories",
            "dataset.shards": "trajectories returns prompts generations hidden_states lexical_states untrained_states",
            "labeller": f"generations {LABELS}",
            **{
                f"labeller.{key}": f"prompts generations {LABELS} {LEXICAL}"
                for key in ("template", "every", "history", "inputs")
            },
            **{f"labeller.{key}": LABELS for key in ("layer", "pooling", "pool_over")},
            "labeller.layers": "hidden_states untrained_states",
            "labeller.random_weights": f"generations {REAL}",
            "returns": "returns",
            "returns.reward": "returns preference_policy",
            "probes": "probes",
            "awr": "awr_policy",
            **{f"awr.{key}": "awr_policy online_policy" for key in ("width", "depth", "encoder", "fusion")},
            "awr.arms": f"awr_policy evaluation evaluation_curve {UNTRAINED} {LEXICAL}",
            "awr.seeds": "awr_policy online_policy evaluation evaluation_curve",
            "online": "online_policy",
            "online.arms": "online_policy evaluation evaluation_curve",
            "player": "evaluation",
            "player.max_examples": "",  # there are none
            "evaluation": EVALUATIONS,
            "evaluation.curve": "awr_policy evaluation_curve",
            "evaluation.video": "video",
            **{f"evaluation.{key}": "report" for key in ("margin", "stage")},
        },
    ),
    "skills-smoke": (
        ["ppo={bonus: rnd, resets: optimistic}", "skills.against_ppo=true"],
        {
            "seed": "skill skill_control ppo_policy",
            "env": f"skill skill_evaluation {CONTROLS} ppo_policy evaluation",
            "ppo": "skill skill_control ppo_policy",
            **{f"ppo.{key}": "ppo_policy" for key in ("anneal", "snapshots")},
            "skills": "skill",
            **{f"skills.{key}": "skill skill_control" for key in SkillTraining.model_fields},
            **{f"skills.{key}": "skill skill_evaluation" for key in ("modules", "proposals")},
            **{f"skills.{key}": CONTROLS for key in ("controls", "compared")},
            "skills.against_ppo": "ppo_policy evaluation",
            "skills.against_random": "",  # the form is code
            "skills.form": f"skill {RANDOM}",
            "evaluation": "skill_evaluation skill_control_evaluation evaluation",
            "evaluation.num_envs": "evaluation",
            **{f"evaluation.{key}": "" for key in ("curve", "video")},
        },
    ),
    "clip-procgen": (
        ["clip={arms: [lambda_1, ppg, rainbow], training: {kinds: noise}}"],
        {
            "env": f"{CLIP_FRAMES} clip_evaluation",
            "ppo": "clip_policy",
            **{
                f"ppo.{key}": ""
                for key in ("width", "depth", "resets", "reset_ratio", "bonus_weight", "bonus_learning_rate")
            },
            "clip": "clip_policy",
            **{
                f"clip.{key}": CLIP_FRAMES
                for key in ("frame_size", "frame_stack", "training_levels", "held_out_share", "encoder")
            },
            **{f"clip.{key}": "clip_policy clip_evaluation clip_latents" for key in ("arms", "seeds")},
            "clip.probe_states": "clip_states",
            "clip.unseen_levels": "clip_states clip_evaluation",
            "clip.robustness": "clip_evaluation",
            "evaluation": "clip_evaluation",
            **{f"evaluation.{key}": "" for key in ("curve", "video")},
        },
    ),
    "preferences-demo": (
        [
            "preferences={methods: [direct_pref_ppo, pebble], schedule: linear, budget: 40}",
            "preferences={teacher: model, model: {inputs: image}}",
        ],
        {
            "env": "preference_policy preference_evaluation",
            "ppo": "preference_policy",
            **{f"ppo.{key}": "" for key in ("resets", "reset_ratio", "bonus_weight", "bonus_learning_rate")},
            "preferences": "preference_policy",
            "preferences.agreement_gap": "preferences_report",
            **{f"preferences.{key}": "preference_policy preference_evaluation" for key in ("methods", "seeds")},
            **{f"preferences.{key}": "" for key in ("mistake_rate", "margin", "myopic_gamma", "pieces")},  # of others
            "evaluation": "preference_evaluation",
            **{f"evaluation.{key}": "" for key in ("curve", "video")},
        },
    ),
}
# Values to try where a type suggests none, by the key's last word.
VALUES = {
    word: values
    for words, values in [
        ("name", ["Craftax-Symbolic-v1", "other"]),
        ("margin stage", [1]),
        ("model revision rules goal", ["other"]),
        ("seeds pieces", [[5, 6, 7, 8]]),
        ("arms methods", [["real", "baseline"], ["lambda_0"], ["sac"]]),
        ("layers", [[4, 6]]),
        ("template", ["full"]),
        ("encoder", ["craftax"]),
        ("pooling", ["mean"]),
        ("chat thinking", [False]),
        ("expectile saved_starts", [0.9]),
        ("video", ["ppo/0"]),
        ("start", ["awr"]),
        ("reward", ["pref_ppo/0"]),
        ("modules", ["classic"]),
        ("compared", [[0, 1]]),
        ("kinds", ["blur"]),
        ("severities", ["hard"]),
        ("time_limit random_weights beta", [150]),
        ("cron", ["0 2 * * *"]),
        ("timezone", ["Europe/London"]),
        ("url", ["redis://localhost"]),
    ]
    for word in words.split()
}
# These need files or imports, or change the graph itself: settings to start from, the change, and what it edits.
WITH_IMPORT = ["env.time_limit=null", "dataset={imported: old, with_ppo: true}"]
SHARDS = "trajectories returns prompts hidden_states lexical_states untrained_states"
INSTRUCTED = "env.name=Craftax-Classic-Instructions-v1"
HINDSIGHT = "labeller={future: 4, captions: craftax, template: caption, play_template: instruction}"
STEERED = [HINDSIGHT, "steering={behaviours: craftax, start.teacher_steps: 5}"]
WRITTEN = ["labeller.writer.model=some/writer"]
READ = f"{UNTRAINED} {LEXICAL} hidden_states hidden_stats probes evaluation"
SPECIAL = {
    "labeller.future": ([HINDSIGHT], 5, f"prompts {READ}"),
    "labeller.captions": ([HINDSIGHT], "wordings.yaml", f"prompts {READ}"),
    "labeller.play_template": ([HINDSIGHT], "brief", "hidden_stats untrained_stats lexical_stats probes evaluation"),
    "labeller.extract": (WRITTEN, "Plan:", f"writings {READ}"),
    **{
        f"labeller.writer.{key}": (WRITTEN, value, f"writings {READ}")
        for key, value in {
            "backend": "vllm",
            "model": "other",
            "revision": "other",
            "dtype": "bfloat16",
            "temperature": 0.5,
            "max_tokens": 9,
            "thinking": "false",
            "seed": 1,
        }.items()
    },
    "steering.behaviours": ([HINDSIGHT], "craftax", "behaviours steering"),
    "steering.split": (STEERED, "train", "steering"),
    "steering.steps": (STEERED, 9, "steering"),
    "steering.start.teacher_steps": (STEERED, 6, "starts steering"),
    "steering.start.edits": (STEERED, "wood=1", "steering"),
    "evaluation.conditions.NAME.start.teacher_steps": (
        ["evaluation.conditions.NAME.labels=live"],
        5,
        "starts evaluation_condition",
    ),
    "dataset.imported": (["env.time_limit=null", "dataset.with_ppo=true"], "old", f"imported {SHARDS}"),
    "dataset.with_ppo": (WITH_IMPORT, "false", f"ppo_policy {SHARDS} evaluation video"),
    "dataset.keep_labels": ([*WITH_IMPORT, "labeller.width=576"], "true", "hidden_states"),
    "dataset.labelled": (["awr.arms=[baseline]"], "false", "prompts hidden_states hidden_stats probes"),
    "dataset.played_by": ([], "player", "ppo_policy trajectories evaluation video"),
    "labeller.backend": (
        ["labeller.layer=-1"],
        "vllm",
        "hidden_states hidden_stats probes evaluation",
    ),
    "env.describe": ([], f"{TOYS}:hashed_vector", "prompts awr_policy evaluation"),
    "env.goals": (
        [INSTRUCTED],
        "[collect_wood, place_table]",
        "ppo_policy trajectories prompts awr_policy evaluation video",
    ),
    "env.wordings": ([INSTRUCTED], "wordings.yaml", "prompts awr_policy evaluation"),
    "env.split": ([INSTRUCTED], "test", "prompts awr_policy evaluation"),
    "evaluation.verdict_under": (["evaluation.conditions=[stale]"], "stale", "report"),
    **{
        f"evaluation.conditions.NAME.{key}": (
            [INSTRUCTED, "evaluation.conditions.NAME.labels=live"],
            value,
            "evaluation_condition",
        )
        for key, value in {
            "labels": "stale",
            "labeller.template": "full",
            "labeller.play_template": "full",
            "labeller.every": 2,
            "start.edits": "wood=1",
            "env.name": f"{TOYS}:Signs",
            "env.time_limit": 9,
            "env.describe": f"{TOYS}:shout",
            "env.wordings": "wordings.yaml",
            "env.split": "test",
        }.items()
    },
    "awr.learner": ([], f"{TOYS}:Signs", "awr_policy"),
    "awr.td_lambda": (["awr.critic=td_lambda"], "0.5", "awr_policy"),
    "labeller.width": (
        [f"labeller={{backend: '{TOYS}:HashLabeller', width: 300}}"],
        "301",
        f"hidden_states hidden_stats probes {LEXICAL} awr_policy evaluation",
    ),
    "player.examples": (["player={enabled: true, form: harnessed}"], "examples.jsonl", "evaluation"),
    "skills.templates": (["study=skills", "skills.proposals=1"], "templates", "skill"),
}
# `extends` and `study` choose the settings and the graph. The tests of resuming CLIP and importing Orbax have the rest.
NOT_HERE = {"extends", "study", "clip.resume", "ppo.checkpoint", *SPECIAL}


class AnyModel(ModelResolver):
    def resolve(self, model, revision, field):
        return ResolvedModel(f"{model}@{revision}", 576, 30)

    def traits(self, question, resolved, is_served):
        return resolved.chat_model_traits


def words_of(annotation):
    arguments = typing.get_args(annotation)
    return (
        list(arguments)
        if typing.get_origin(annotation) is typing.Literal
        else [word for part in arguments for word in words_of(part)]
    )


def candidates(experiment, key):
    *sections, word = key.split(".")
    field = type(reduce(getattr, sections, experiment)).model_fields[word]
    value = value_at(experiment, key)
    if isinstance(value, bool):
        return [not value]
    numbers = [value * 2, value / 2, value + 1, value + 0.5] if isinstance(value, int | float) else []
    typed = [*VALUES.get(word, []), *numbers, *words_of(field.annotation)]
    anything = ["2", "2G", "http://127.0.0.1:9", ["--nice"], ["report"]] if key.startswith("execution") else []
    return [candidate for candidate in (*typed, *anything) if candidate != value]


def changed_experiment(preset, settings, key):
    for value in candidates(experiment := load_experiment(preset, settings), key):
        text = f"[{', '.join(map(str, value))}]" if isinstance(value, list) else value
        try:
            changed = load_experiment(preset, [*settings, f"{key}={text}"])
        except BadInput:
            continue
        if value_at(changed, key) != value_at(experiment, key):
            return changed
    return None


def edited_assets(before, after):
    """Those whose own recipe or partitions differ. Exactly they, and what is built from them, have new fingerprints."""
    edited = before.keys() ^ after.keys()
    edited |= {node for node in before.keys() & after.keys() if before[node].settings != after[node].settings}
    assets = {node.asset for node in edited}
    for node in (node for node in after if node in before):  # inputs come first
        inputs = [address.node for step in (before[node], after[node]) for address in step.inputs]
        edited |= {node} if edited & set(inputs) else set()
        assert (before[node].fingerprint != after[node].fingerprint) == (node in edited), node
    return assets


def facts_of(steps):
    """What the report and the methods of this plan would be told from."""
    *earlier, report = steps.values()
    manifests = [
        SimpleNamespace(
            asset=step.asset,
            partition=step.node.partition,
            settings=json.loads(json.dumps(step.settings)),
            inputs=[address.node for address in step.inputs],
            locations={},
        )
        for step in earlier
    ]
    return Facts("", effective_settings(manifests, RECIPE_TYPES, None, report.recipe), manifests)


OTHER_SHAPES = [
    ["awr.arms=[bc]", "dataset.labelled=false"],
    ["awr.arms=[baseline, zero]", "probes.enabled=false"],
    ["awr.arms=[lexical]", "probes.enabled=false"],
    ["awr={arms: [untrained, oracle], critic: iql, best_share: 0.5}", "dataset.checkpoints=spread"],
    ["labeller={backend: lexical, width: 300}", "awr.critic=td_lambda"],
    ["labeller={backend: openai, model: embed, width: 8, layer: -1}"],
    ["labeller={generate_tokens: 4, random_weights: 1}", "dataset.played_by=player"],
    ["returns.reward=pref_ppo/0", "ppo.total_steps=1e6"],
]


def test_the_methods_of_every_preset_name_each_of_its_models_and_no_other(tmp_path):
    models = AnyModel(Record(tmp_path / "models.json"), online=False)
    experiments = [*map(load_experiment, PRESETS), *(load_experiment("smoke", shape) for shape in OTHER_SHAPES)]
    for experiment in experiments:
        variant = variants_of(experiment)[0]
        shards = min(variant.dataset.shards, 2)  # since some presets have thousands
        variant = variant.model_copy(update={"dataset": variant.dataset.model_copy(update={"shards": shards})})
        facts = facts_of(make_plan(variant, models).steps)
        study = pkgutil.resolve_name(ALL_STUDIES[variant.study].paper or "ops.report.main_methods")
        text = " ".join(paragraph.as_markdown() for paragraph in study.paragraphs(facts, DisplayNames()))
        listed_revisions = {value for key, value in facts.settings.items() if key.endswith(".revision")}
        assert set(re.findall(r"revision (\S+@\w+)", text)) == listed_revisions, variant.name
        assert facts.settings.keys() - set(KEYS) <= {key for key in facts.settings if ".conditions." in key}


def test_the_methods_say_which_arms_were_trained_in_which_way(tmp_path):
    experiment = load_experiment("online-smoke", ["awr.arms=[baseline, bc]", "online.arms=[baseline, real]"])
    facts = facts_of(make_plan(experiment, AnyModel(Record(tmp_path / "models.json"), online=False)).steps)
    paragraphs = pkgutil.resolve_name("ops.report.main_methods").paragraphs(facts, DisplayNames())
    text = paragraphs[1].as_markdown()
    assert "The offline arms (baseline, bc) were trained offline by advantage-weighted regression" in text
    assert "The exception is bc, which was trained by behaviour cloning." in text
    assert "The online arms (baseline, real) were trained by PPO" in text


def test_every_setting_changes_exactly_the_fingerprints_it_should(tmp_path):
    keys = [key for key in KEYS if key not in NOT_HERE and not key.startswith("execution.slurm.jobs")]
    models, wrong, tried = AnyModel(Record(tmp_path / "models.json"), online=False), {}, set()
    listed_unlike_the_hash = {}
    for preset, (settings, rules) in STUDIES.items():
        experiment = load_experiment(preset, settings)
        before = make_plan(experiment, models).steps
        listed = facts_of(before).settings
        assert listed.keys() <= set(KEYS)
        for key in keys:
            if (changed := changed_experiment(preset, settings, key)) is None:
                continue
            tried.add(key)
            prefix = max((section for section in rules if f"{key}.".startswith(f"{section}.")), key=len, default=None)
            if (assets := edited_assets(before, make_plan(changed, models).steps)) != set(
                rules.get(prefix, "").split()
            ):
                wrong[preset, key] = assets
            is_empty = value_at(experiment, key) in (None, ())
            if bool(assets) != (key in listed) and not is_empty:
                listed_unlike_the_hash.setdefault(preset, set()).add(key)
    assert wrong == {}
    assert listed_unlike_the_hash == {
        "smoke": {"env.version", "evaluation.video", "probes.enabled", "player.enabled"},
        "skills-smoke": {"env.version", "ppo.snapshots", "skills.against_ppo"},
        "clip-procgen": {"env.version", "ppo.snapshots"},
        "preferences-demo": {"env.version", "ppo.snapshots"},
    }, "A report lists the settings that are hashed, but for those that only add or remake something."
    assert set(keys) - tried == set()
    print(f"{len(tried)} settings")
    assert {key.partition(".")[0] for key in tried} == FullExperiment.model_fields.keys() - {"study", "sweep"}


def test_so_do_the_settings_that_name_stored_things_or_change_the_graph(cli, tmp_path):
    play, home = real_play(), Home.at(None)
    cli("import", save(tmp_path / "old", play, [0], hidden_state=health_labels(play, 576)), "--name=old")
    (tmp_path / "examples.jsonl").write_text(json.dumps(OLD_LINE))
    (tmp_path / "wordings.yaml").write_text(SHIPPED_WORDINGS.read_text().replace("Get a log", "Get one log"))
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / "propose.jinja").write_text("Name a skill.")

    def steps(*settings):
        experiment = with_imports(load_experiment("smoke", settings), home)
        return make_plan(experiment, AnyModel(home.models, online=False)).steps

    found = {
        key: edited_assets(steps(*settings), steps(*settings, f"{key}={value}"))
        for key, (settings, value, _) in SPECIAL.items()
    }
    assert found == {key: set(assets.split()) for key, (_, _, assets) in SPECIAL.items()}
