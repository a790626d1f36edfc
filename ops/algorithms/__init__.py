"""The learning algorithms are PPO, AWR, SAC and Rainbow. All of them train in the loop of `loop.py`."""
