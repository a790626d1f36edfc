# Model-written.
"""Stand beside a furnace and a table at once. Placing a furnace takes one stone."""


def done(before, after):
    return after.near("furnace") and after.near("crafting_table")


def reward(before, after):
    return float(done(before, after))


TASKS = [
    Task("collect_wood", n=6),
    Task("place_table"),
    Task("make_wood_pickaxe"),
    Task("collect_stone", n=2),
    Task("place_table"),
    Task("place_furnace", done=done, reward=reward),
]
