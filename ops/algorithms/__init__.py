"""The learners: PPO, AWR, SAC and Rainbow."""
