# Model-written.
"""Mine coal with a pickaxe."""


def done(before, after, n):
    return after.coal >= n


def reward(before, after):
    if after.coal != before.coal:  # a loss counts too, or it would pay to spend it and gather it again
        return after.coal - before.coal
    closer = before.distance("coal") - after.distance("coal")
    wasted = max(before.wood - after.wood, 0)
    return 0.05 * closer + 0.1 * (after.health - before.health) - 0.5 * wasted


TASKS = [
    Task("collect_wood", n=3),
    Task("place_table"),
    Task("make_wood_pickaxe"),
    Task("collect_stone"),
    Task("collect_coal", done=done, reward=reward),
]
