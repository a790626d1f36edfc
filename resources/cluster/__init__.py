"""Work reaches other processes through this package: SLURM jobs, a Redis queue, and a pool of local workers."""
