# Model-written.
"""Make a stone pickaxe at a table, from one wood and one stone."""


def done(before, after):
    return after.stone_pickaxe >= 1


def reward(before, after):
    if done(before, after):
        return 1
    return 0.05 * (before.distance("crafting_table") - after.distance("crafting_table"))


TASKS = [
    Task("collect_wood", n=6),
    Task("place_table"),
    Task("make_wood_pickaxe"),
    Task("collect_stone"),
    Task("place_table"),
    Task("make_stone_pickaxe", done=done, reward=reward),
]
