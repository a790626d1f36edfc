# Model-written.
"""Make a wooden pickaxe at a table, from one wood."""


def done(before, after):
    return after.pickaxe >= 1


def reward(before, after):
    if done(before, after):
        return 1
    return 0.05 * (before.distance("crafting_table") - after.distance("crafting_table"))


TASKS = [
    Task("collect_wood", n=3),
    Task("place_table"),
    Task("make_wood_pickaxe", done=done, reward=reward),
]
