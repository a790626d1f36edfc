import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric, _validate_param

from assets.tracking import track
from resources.home.layout import Home
from resources.tracking.mlflow_tracker import Tracker
from resources.tracking.names import accepted_name
from tests.helpers import ONE_POLICY, build
from tests.resources.tracking.test_mlflow_tracker import client_of

LEARNER = """
from ops.algorithms.offline.learner import Learner

class Odd(Learner):
    def update(self, batch):
        for weights in self.network.parameters():
            weights.data += 0.01
        return {"accuracy@1": 0.25, "accuracy#1": 0.5, "loss (%)//": 0.75, "plain": 1.0}
"""


@given(st.text("ab./ @é\n", max_size=8))
@example("..a")
@example("a" * 300)
def test_mlflow_takes_every_accepted_name(name):
    _validate_metric(accepted_name(name), 0.0, 0, 0)
    _validate_param(accepted_name(name), "")


@pytest.mark.parametrize("name", ["train/loss", "real - baseline", "awr.beta", "größe: 1", "a" * 250])
def test_a_name_that_mlflow_takes_is_unchanged(name):
    assert accepted_name(name) == name


@pytest.mark.slow
def test_a_learner_with_odd_names_keeps_each_curve_and_its_model(toy_home, tmp_path):
    (tmp_path / "odd.py").write_text(LEARNER)
    built = build(toy_home, *ONE_POLICY, f"awr.learner={tmp_path / 'odd.py'}:Odd", until="awr_policy")
    run_id = track(Tracker(Home(toy_home)), Home(toy_home).store, "odd", built["awr_policy[real/0]"])

    metrics = client_of(toy_home).get_run(run_id).data.metrics
    assert sorted(value for name, value in metrics.items() if name.startswith("train/accuracy_1-")) == [0.25, 0.5]
    assert [value for name, value in metrics.items() if name.startswith("loss ___/")] == [0.75]
    assert metrics["train/plain"] == 1
    assert client_of(toy_home).get_model_version("odd.real", 1).run_id == run_id
