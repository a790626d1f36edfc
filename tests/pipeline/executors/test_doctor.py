import pytest

from benchmarks.ui import free_ports


def results(reply):
    return {check["name"]: check["result"] for check in reply.json["checks"]}


def test_a_laptop_needs_neither_redis_nor_slurm(cli, study):
    reply = cli(*study.arguments("doctor", "--set=execution.device=cpu"))
    ok, skipped = ("store", "mlflow", "devices", "model"), ("memory", "redis", "ssh", "slurm")
    assert (reply.status, results(reply)) == (0, dict.fromkeys(ok, "ok") | dict.fromkeys(skipped, "skipped"))


def test_one_failure_does_not_hide_the_next_and_each_says_what_to_do(cli, study, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "nan")
    study.edit({"execution.queue": {"enabled": True, "url": f"redis://127.0.0.1:{free_ports(1)[0]}"}})
    reply = cli(*study.arguments("doctor"))
    failed = {check["name"]: check["detail"] for check in reply.json["checks"] if check["result"] == "failed"}
    assert (reply.status, list(failed)) == (1, ["model", "redis"])
    assert "Check the model" in failed["model"]
    assert "correct execution.queue.url" in failed["redis"]


def test_a_teacher_that_the_main_study_needs_is_tried_too(cli, study):
    feedback = {"budget": 4, "segment_steps": 4, "pretraining_steps": 64}
    study.edit({"returns.reward": "pref_ppo/0", "preferences": feedback})
    study.edit({"preferences.teacher": "model", "preferences.model.backend": "openai"})
    [failed] = [check for check in cli(*study.arguments("doctor")).json["checks"] if check["result"] == "failed"]
    assert (failed["name"], failed["field"]) == ("study", "execution.teacher_url")


@pytest.mark.parametrize(("cluster", "ssh"), [("accounted", "ok"), ("plain", "skipped")], indirect=["cluster"])
def test_a_cluster_passes_with_or_without_accounting_and_no_job_is_submitted(cli, cluster, study, ssh):
    before = cluster.run("squeue", "--states=all", "--format=%i").split()
    reply = cli(*study.arguments("doctor"))
    assert (reply.status, results(reply)["ssh"], results(reply)["slurm"]) == (0, ssh, "ok")
    assert ("no sacct" in reply.json["checks"][-1]["detail"]) == (cluster.name == "plain")
    assert set(cluster.run("squeue", "--states=all", "--format=%i").split()) <= set(before)
