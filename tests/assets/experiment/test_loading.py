import pytest
from hypothesis import given
from hypothesis import strategies as st

from assets.experiment.assignments import KEYS
from pipeline import BadInput, load_experiment
from pipeline.experiments import PRESETS


@pytest.fixture
def write(tmp_path):
    def write(text, name="study.yaml", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize("typed", ["1e6", "1_000_000", "1000000", "1.0E+6", "'1e6'", "01000000"])
def test_numbers_read_as_people_type_them(write, typed):
    experiment = load_experiment(write(f"ppo: {{total_steps: {typed}, learning_rate: 3e-4}}"))
    assert (experiment.ppo.total_steps, experiment.ppo.learning_rate) == (1_000_000, 0.0003)


def test_words_that_yaml_would_convert_stay_text(write):
    experiment = load_experiment(write("name: no\nlabeller: {revision: 1.10, chat: no}"))
    assert (experiment.name, experiment.labeller.revision, experiment.labeller.chat) == ("no", "1.10", False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_alike(write, encoding):
    assert load_experiment(write("# café\r\nawr:\r\n  beta: 2\r\n", encoding=encoding)).awr.beta == 2


def test_pasted_no_break_spaces_are_spaces(write):
    assert load_experiment(write("awr:\n\xa0\xa0beta:\xa02")).awr.beta == 2


def test_extends_merges_key_by_key_and_overrides_win(write):
    write("extends: smoke\nname: base\nawr: {beta: 1, steps: 7}\nlabeller: {template: t.jinja}", "sub/base.yaml")
    template = write("{{ scene }}", "sub/t.jinja")
    path = write("extends: sub/base.yaml\nawr: {beta: 2, seeds: [5]}", "Étude 2.yaml")
    experiment = load_experiment(path, ["awr.seeds=[3, 4]", "dataset={shards: 9}"])

    assert (experiment.awr.beta, experiment.awr.steps, experiment.awr.seeds) == (2, 7, (3, 4))
    assert (experiment.dataset.shards, experiment.dataset.steps_per_shard) == (9, 512)
    assert experiment.labeller.template == str(template)
    assert experiment.name == "Etude-2"
    assert experiment == load_experiment(path, {"awr.seeds": [3, 4], "dataset": {"shards": 9}})


@pytest.mark.parametrize(
    ("text", "line", "field", "words"),
    [
        ("seed: 1\nawr:\n  betta: 3", 3, "awr.betta", "Did you mean awr.beta?"),
        ("labeler: {every: 2}", 1, "labeler", "Did you mean labeller?"),
        ("ppo:\n  shards: 2", 2, "ppo.shards", "Did you mean dataset.shards?"),
        ("awr:\n  beta: 1\n  beta: 2", 3, "awr.beta", "already set on line 2"),
        ("awr: {beta: 1}\nawr: {steps: 2}", 2, "awr", "already set on line 1"),
        ("awr: {beta: 1}\nawr.beta: 2", 2, "awr.beta", "already set on line 1"),
        ("\nawr: {beta: 0}", 2, "awr.beta", "greater than 0"),
        ("awr: {beta: nan}", 1, "awr.beta", "finite"),
        ("awr: {beta: }", 1, "awr.beta", "is empty"),
        ("awr: {steps: 1.5}", 1, "awr.steps", "whole number"),
        ("awr: {steps: true}", 1, "awr.steps", "must be a number"),
        ("awr:\n  steps: 1,000", 2, "awr.steps", "without commas"),
        ("awr: {steps: 1,000}", 1, "awr", "without commas"),
        ("awr: {seeds: 3}", 1, "awr.seeds", "list in brackets"),
        ("awr: {seeds: [1, 1]}", 1, "awr.seeds", "must not repeat"),
        ("awr: {arms: []}", 1, "awr.arms", "at least one"),
        ("awr: {arms: [real, shufled]}", 1, "awr.arms", "Did you mean shuffled?"),
        ("awr: 5", 1, "awr", "is a section"),
        ("returns: {gamma: 1.5}", 1, "returns.gamma", "less than or equal to 1"),
        ("env: {name: Craftax-Classic-v1}", 1, "env.name", "Did you mean Craftax-Classic-Symbolic-v1?"),
        ("ppo: {total_steps: 100}", 1, "ppo.total_steps", "which is 4096"),
        ("ppo: {num_envs: 3, rollout_steps: 5}", 1, "ppo.minibatches", "is 8, but must divide"),
        ("labeller: {backend: vlm}", 1, "labeller.backend", "must be transformers"),
        ("labeller: {template: ful}", 1, "labeller.template", "full or brief"),
        ("labeller: {pool_over: generated}", 1, "labeller.generate_tokens", "at least 1"),
        ("labeller: {backend: vllm_server, layer: 8}", 1, "labeller.layer", "only the last"),
        ("labeller: {backend: http, layers: [1]}", 1, "labeller.layers", "one layer"),
        (
            "labeller: {backend: vllm_server, inputs: image, generate_tokens: 9}",
            1,
            "labeller.pool_over",
            "must be prompt",
        ),
        ("execution: {server_url: localhost}", 1, "execution.server_url", "http://"),
        ("execution: {server_url: 'http://me:hunter2@127.0.0.1'}", 1, "execution.server_url", "is set, but must not"),
        ("execution.slurm.local_assets: ['', reprot]", 1, "execution.slurm.local_assets", "there is no asset"),
        ("name: ../elsewhere", 1, "name", "letters"),
        ("extends: dmeo", 1, "extends", "Did you mean demo?"),
        ("extends: study.yaml", 1, "extends", "circle"),
        ("awr:\n\tbeta: 1", 2, None, "spaces instead of tabs"),
        ("# only a comment", 1, None, "is empty"),
        ("- a list", 1, None, "key: value"),
        ("seed: &loop [*loop]", 1, "seed", "flat list"),
    ],
)
def test_a_mistake_is_named_by_file_line_and_key(write, text, line, field, words):
    path = write(text)
    with pytest.raises(BadInput) as caught:
        load_experiment(path)
    assert (caught.value.file, caught.value.field) == (str(path), field)
    assert f"line {line}:" in caught.value.message
    assert words in caught.value.message


def test_a_mistake_in_an_extended_file_names_that_file(write):
    base = write("awr: {beta: -1}", "base.yaml")
    with pytest.raises(BadInput) as caught:
        load_experiment(write("extends: base.yaml"))
    assert caught.value.file == str(base)


@pytest.mark.parametrize("override", ["awr.beta", "awr.betta=1", "awr.beta=x", "awr.seeds=[1", "extends=demo", "awr=1"])
def test_a_bad_override_is_refused(override):
    with pytest.raises(BadInput, match=r"^--set: "):
        load_experiment("smoke", [override])


@pytest.mark.slow
@given(st.sampled_from(KEYS), st.text(max_size=12) | st.text("0123456789e_-+.,[]{}:&*!~/'\" ", max_size=8))
def test_any_override_is_read_or_refused_cleanly(key, text):
    try:
        experiment = load_experiment("smoke", [f"{key}={text}"])
    except BadInput as error:
        refusal = error.message
    else:
        refusal = None
        assert type(experiment).model_validate(experiment.model_dump()) == experiment
    assert refusal is None or refusal.startswith("--set: ")


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_load_under_their_own_name(preset):
    assert load_experiment(preset).name == preset


@pytest.mark.parametrize(
    ("overrides", "margin"),
    [
        ([], 1),
        (["env.name=Craftax-Classic-Symbolic-v1"], 1),
        (["env.name=BabyAI-GoToObj-v0"], None),
        (["sweep.env.name=[BabyAI-GoToObj-v0, CartPole-v1]"], None),
        (["sweep.variants={baby: {env.name: BabyAI-GoToObj-v0}}"], None),
        (["evaluation.margin=0.1", "env.name=BabyAI-GoToObj-v0"], 0.1),
    ],
)
def test_a_presets_margin_is_not_carried_into_another_game(overrides, margin):
    assert load_experiment("demo", overrides).evaluation.margin == margin


def test_a_file_from_init_does_not_carry_the_presets_margin_into_another_game(cli):
    cli("init", "demo")
    assert load_experiment("experiment.yaml").evaluation.margin == 1
    assert load_experiment("experiment.yaml", ["env.name=BabyAI-GoToObj-v0"]).evaluation.margin is None
