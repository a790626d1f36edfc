import pytest

from tests.pipeline.executors.studies import Cluster, Gate, Study


@pytest.fixture
def study(tmp_path):
    with Study(tmp_path) as made:
        yield made


@pytest.fixture
def gate(tmp_path, monkeypatch):
    made = Gate(tmp_path / "gate")
    monkeypatch.setenv("TOY_GATE", str(made.folder))
    yield made
    made.open()


@pytest.fixture
def cluster(request, services, study, gate, monkeypatch):
    """`plain`, unless the test asks for another. The study's jobs go to it, and pass the gate."""
    made = Cluster(services, getattr(request, "param", "plain"))
    if made.name != "accounted":
        monkeypatch.setenv("SLURM_CONF", str(made.configuration))
    setup = study.folder / "set up.sh"
    setup.write_text(f"export TOY_GATE={gate.folder}")
    slurm = {"poll_seconds": 0.5, "setup": str(setup), **(services.login if made.name == "accounted" else {})}
    study.edit({"execution.executor": "slurm", **{f"execution.slurm.{key}": value for key, value in slurm.items()}})
    yield made
    made.run("scancel", "--me", "--full", "--signal=KILL")
    made.run("scancel", "--me")
    made.wait()  # since they count against the site's limits
