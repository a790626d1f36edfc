# Model-written.
"""Mine stone with a pickaxe."""


def done(before, after, n):
    return after.stone >= n


def reward(before, after):
    if after.stone != before.stone:  # a loss counts too, or it would pay to spend it and gather it again
        return after.stone - before.stone
    closer = before.distance("stone") - after.distance("stone")
    wasted = max(before.wood - after.wood, 0)
    return 0.05 * closer + 0.1 * (after.health - before.health) - 0.5 * wasted


TASKS = [
    Task("collect_wood", n=3),
    Task("place_table"),
    Task("make_wood_pickaxe"),
    Task("collect_stone", done=done, reward=reward),
]
