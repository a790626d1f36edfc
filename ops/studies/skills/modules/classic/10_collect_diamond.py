# Model-written.
"""Mine a diamond with an iron pickaxe."""


def done(before, after, n):
    return after.diamond >= n


def reward(before, after):
    if after.diamond != before.diamond:  # a loss counts too, or it would pay to spend it and gather it again
        return after.diamond - before.diamond
    closer = before.distance("diamond") - after.distance("diamond")
    wasted = max(before.wood - after.wood, 0)
    return 0.05 * closer + 0.1 * (after.health - before.health) - 0.5 * wasted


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
    Task("make_iron_pickaxe"),
    Task("collect_diamond", done=done, reward=reward),
]
