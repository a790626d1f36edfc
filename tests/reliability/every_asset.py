"""Fixed, tiny experiments that between them build every asset."""

from tests.helpers import MODEL, ONE_POLICY, TOYS, build, build_buttons
from tests.ops.studies.clip.tiny import TINY

MAIN = (
    *ONE_POLICY,
    "dataset.shards=1",
    "labeller={generate_tokens: 2, inputs: both}",
    "online={arms: [real], total_steps: 16, num_envs: 2, rollout_steps: 8}",
    "evaluation={curve: 2, video: ppo/0, conditions: [zeroed]}",
)
CONTROLS = (
    f"labeller={{backend: transformers, model: {MODEL}, width: null, layer: 1}}",
    "dataset.shards=1",
    "awr.arms=auto",
)
SKILL = "skills={proposals: 0, success_state_rate: 0, steps_per_skill: 2048}"
AT_RANDOM = "skills={form: structured, proposals: 1, trial_steps: 2048, trial_success: 0}"
CLIP = (*TINY, f"env.name={TOYS}:ColourSigns", "clip.arms=lambda_0.1")
PEBBLE = ("preferences={methods: pebble, budget: 4}", "ppo.total_steps=512")
WRITTEN = (
    f"labeller={{writer: {{model: {MODEL}, max_tokens: 3, temperature: 0}}, every: 8}}",
    "dataset={shards: 1, steps_per_shard: 32}",
)
STEERED = (*ONE_POLICY, "steering.start.teacher_steps=[1, 3]")


def build_main(home):
    return list(build(home, *MAIN).values())


def build_further(home, encoder):
    builds = [
        build(home, SKILL, source="skills-smoke"),
        build(home, SKILL, "study=main", "dataset.played_by=skills", until="skill_policy", source="skills-smoke"),
        build(home, SKILL, AT_RANDOM, assets=["random_skill_evaluation"], source="skills-smoke"),
        build(home, *CLIP, encoder, source="clip-smoke"),
        build(home, *PEBBLE, source="preferences-smoke"),
        build(home, *CONTROLS, assets=["lexical_stats", "untrained_stats"]),
        build_buttons(home, *WRITTEN, until="writings"),
        build_buttons(home, *STEERED, assets=["steering", "behaviours"]),
    ]
    return list({artifact.path: artifact for built in builds for artifact in built.values()}.values())
