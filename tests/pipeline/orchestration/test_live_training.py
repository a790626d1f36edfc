"""A checkpoint's MLflow run, from the start of its training."""

import pytest

from ops.algorithms.ppo.ppo import Trainer
from pipeline import RunFailed, load_experiment, materialize
from resources.store import checkpoints
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from tests.helpers import TOY, eventually
from tests.resources.tracking.test_mlflow_tracker import client_of, runs_of

SETTINGS = ["ppo.total_steps=512", "execution.checkpoint_seconds=0"]


def steps_logged(home):
    return [
        [point.step for point in client_of(home).get_metric_history(run.info.run_id, "train/entropy")]
        for run in runs_of(home)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "raised", "status"), [(ValueError, RunFailed, "FAILED"), (KeyboardInterrupt, KeyboardInterrupt, "KILLED")]
)
def test_the_curve_comes_as_it_trains_and_a_resumed_step_continues_its_run(
    tmp_path, monkeypatch, error, raised, status
):
    train_once, experiment = Trainer.train_once, load_experiment(TOY, SETTINGS)

    def stop_once_three_points_are_shown(self):
        if self.updates_done == 3:
            eventually(lambda: steps_logged(tmp_path) == [[64, 128, 192]], 20)
            assert [run.info.status for run in runs_of(tmp_path)] == ["RUNNING"]
            raise error("on purpose")
        train_once(self)

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_UPDATES", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_once", stop_once_three_points_are_shown)
        with pytest.raises(raised, match="on purpose" if raised is RunFailed else None):
            materialize(experiment, tmp_path, until="ppo_policy")
    [stopped] = runs_of(tmp_path)
    assert stopped.info.status == status

    checkpoint = Artifact.open(materialize(experiment, tmp_path, until="ppo_policy").path("ppo_policy"))
    [finished] = runs_of(tmp_path)
    assert (finished.info.run_id, finished.info.status) == (stopped.info.run_id, "FINISHED")
    assert finished.data.tags["craftline.digest"] == checkpoint.manifest.digest
    assert sorted(steps_logged(tmp_path)[0]) == read_table(checkpoint, "curves.parquet")["step"].to_list()

    materialize(experiment, tmp_path, until="ppo_policy", rebuild=["ppo_policy"])
    assert [run.info.run_id for run in runs_of(tmp_path)] == [stopped.info.run_id]
