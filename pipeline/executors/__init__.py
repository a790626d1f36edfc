"""Building steps elsewhere: as SLURM jobs, or by workers that share a Redis queue."""
