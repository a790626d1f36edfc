# Model-written.
"""Stand beside a crafting table. Placing one takes two wood."""


def done(before, after):
    return after.near("crafting_table")


def reward(before, after):
    return float(done(before, after))


TASKS = [
    Task("collect_wood", n=2),
    Task("place_table", done=done, reward=reward),
]
