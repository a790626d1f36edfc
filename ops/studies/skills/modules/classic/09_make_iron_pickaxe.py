# Model-written.
"""Make an iron pickaxe beside a table and a furnace, from one each of wood, stone, coal and iron."""


def done(before, after):
    return after.iron_pickaxe >= 1


def reward(before, after):
    if done(before, after):
        return 1
    return 0.05 * (before.distance("crafting_table") - after.distance("crafting_table"))


TASKS = [
    Task("collect_wood", n=9),
    Task("place_table"),
    Task("make_wood_pickaxe"),
    Task("collect_stone"),
    Task("place_table"),
    Task("make_stone_pickaxe"),
    Task("collect_coal"),
    Task("collect_iron"),
    Task("collect_stone", n=3),
    Task("place_table"),
    Task("place_furnace"),
    Task("make_iron_pickaxe", done=done, reward=reward),
]
