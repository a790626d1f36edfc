"""`make test-gpu` runs the main study's ops on a GPU, times them beside baselines, and checks them on the CPU."""
