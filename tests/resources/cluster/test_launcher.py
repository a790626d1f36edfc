from pathlib import Path

import psutil

from resources.cluster.launcher import JobRequest, LocalProcesses


def test_a_local_job_can_be_found_as_soon_as_it_is_submitted(tmp_path):
    # The more variables a new process has, the later Linux shows them.
    share = {f"VARIABLE_{number}": "a" for number in range(20_000)}
    launcher = LocalProcesses(tmp_path / "jobs", [share])
    arguments = ["-c", "import time; time.sleep(60)", "-m", str(tmp_path)]

    for _ in range(20):
        [job] = launcher.submit(JobRequest(tmp_path, arguments))
        process = psutil.Process(int(job.id))
        try:
            assert process.environ().get("VARIABLE_19999") == "a"
            assert Path(process.cmdline()[-1]) == tmp_path
        finally:
            process.kill()
            process.wait()
