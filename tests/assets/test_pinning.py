import pytest

from assets.pinning import Pinned
from pipeline import BadInput, load_experiment


def test_an_empty_goal_is_refused_like_any_other_without_wordings():
    experiment = load_experiment("instructions", ["env.goals=['']"])
    with pytest.raises(BadInput, match="has no wordings"):
        _ = Pinned(experiment, None).described_env
