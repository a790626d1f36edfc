"""`craftline steer` loads a trained policy with its labeller, and serves the page on which a person instructs it.

A *checkpoint* is a stored policy, and its *card* says which game it plays and what it reads. The *labeller* is the
model that turns a prompt into the vector that the policy reads. The *home* is the folder that holds the store.
"""

from collections.abc import Callable, Sequence

from assets.experiment.loading import assemble, read_overrides
from assets.experiment.sweeps import variants_of
from assets.planner.status import status_of
from assets.registry import POLICY_LOADERS
from assets.settings import Experiment
from ops.envs.hosting import hosting_games
from ops.envs.loading import load_environment
from ops.evaluation.agents import Guidance
from ops.evaluation.evaluation import blank_label
from ops.evaluation.settings import BEHAVIOURS_FIELD
from ops.evaluation.steered_game import SteeredGame
from ops.llm.text.behaviours import read_behaviours
from ops.policies.arms import REAL, player_of
from ops.policies.loading import PolicyLoader
from ops.policies.trained_labeller import TrainedLabeller
from pipeline.addresses import find_artifact, names_an_artifact
from pipeline.experiments import load_experiment
from pipeline.web.listening import listen_locally
from pipeline.web.steering_page import serve_steering
from resources.errors import BadInput
from resources.home.layout import Home
from resources.models.spending import capped_spending
from resources.runtime.progress import say
from resources.store.artifact import Artifact


def steer_policy(source: str, home: Home, overrides: Sequence[str], port: int, on_ready: Callable[[str], None]) -> None:
    """Serve the page until interrupted. `source` is a checkpoint, or an experiment whose `real` is played."""
    if names_an_artifact(source):
        checkpoint = Artifact.open(find_artifact(source, home), *POLICY_LOADERS)
        experiment = assemble(read_overrides(overrides))
    else:
        experiment = variants_of(load_experiment(source, overrides, home=home.root))[0]
        checkpoint = _first_real_policy(experiment, home)

    cap = capped_spending(experiment.execution.token_cap, home.store.spending, run=None)
    with listen_locally(port) as listener, hosting_games(), cap:
        say("Loading the policy, and compiling the game.")
        game = _load_game(checkpoint, experiment)
        serve_steering(game, str(checkpoint.manifest.partition), _examples(experiment), listener, on_ready)


def _first_real_policy(experiment: Experiment, home: Home) -> Artifact:
    for node, artifact in status_of(experiment, home).artifacts.items():
        if node.asset in ("awr_policy", "online_policy") and player_of(node.partition) == REAL.name and artifact:
            return artifact
    raise BadInput(f"{experiment.name} has no trained policy of the arm real. {experiment.source.advice_to_run}")


def _load_game(checkpoint: Artifact, experiment: Experiment) -> SteeredGame:
    name = checkpoint.manifest.name
    loader = PolicyLoader(checkpoint)
    card = loader.card
    if card.env is None or card.labeller is None:
        raise BadInput(f"{name} reads no words. Give a checkpoint of an arm such as real.", file=checkpoint.path)

    execution = experiment.execution
    weight = experiment.evaluation.guidance
    game = SteeredGame(
        env=load_environment(card.env, checkpoint.manifest.locations, execution.device),
        policy=loader.policy(execution.device),
        labeller=TrainedLabeller.of(checkpoint, execution),
        guidance=Guidance(weight, blank_label(checkpoint)) if weight else None,
        edits=experiment.steering.start.edits,
    )
    if not game.hears_instructions:
        field = card.labeller.play_field
        problem = f"{name} was trained with a {field} that never uses `instruction`, so it would hear nothing"
        raise BadInput(f"{problem}. Put that in the template, and run again.", field=field)
    return game


def _examples(experiment: Experiment) -> list[str]:
    """Return one wording of each behaviour that the experiment lists."""
    if not experiment.steering.behaviours:
        return []
    examples = []
    for behaviour in read_behaviours(experiment.steering.behaviours, BEHAVIOURS_FIELD).values():
        examples += next(iter(behaviour.wordings.values()), [])[:1]
    return examples
