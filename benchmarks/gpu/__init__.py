"""`make test-gpu`: the main study's stages in one process, checked against the CPU and timed beside baselines."""
