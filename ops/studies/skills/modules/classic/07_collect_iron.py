# Model-written.
"""Mine iron with a stone pickaxe."""


def done(before, after, n):
    return after.iron >= n


def reward(before, after):
    if after.iron != before.iron:  # a loss counts too, or it would pay to spend it and gather it again
        return after.iron - before.iron
    closer = before.distance("iron") - after.distance("iron")
    wasted = max(before.wood - after.wood, 0)
    return 0.05 * closer + 0.1 * (after.health - before.health) - 0.5 * wasted


TASKS = [
    Task("collect_wood", n=6),
    Task("place_table"),
    Task("make_wood_pickaxe"),
    Task("collect_stone"),
    Task("place_table"),
    Task("make_stone_pickaxe"),
    Task("collect_iron", done=done, reward=reward),
]
