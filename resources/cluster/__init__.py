"""SLURM, Redis and other processes."""
