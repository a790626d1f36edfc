"""Executors build steps: on this machine, as SLURM jobs, or by workers that share a Redis queue."""
