# Model-written.
"""Walk to a tree and chop it."""


def done(before, after, n):
    return after.wood >= n


def reward(before, after):
    if after.wood != before.wood:  # a loss counts too, or it would pay to spend it and gather it again
        return after.wood - before.wood
    closer = before.distance("tree") - after.distance("tree")
    return 0.05 * closer + 0.1 * (after.health - before.health)


TASKS = [
    Task("collect_wood", done=done, reward=reward),
]
