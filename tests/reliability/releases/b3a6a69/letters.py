"""A user's template and labeller, written against the second release."""

import numpy as np

from resources.models.labeller import Labels


def prompt(scene):
    return f"{prompt.fixed_prefix}{scene}"


prompt.fixed_prefix = "Look. "


class Letters:
    def __init__(self, config):
        pass

    def label(self, prompts):
        return Labels(np.array([[len(prompt.text), prompt.text.count("e")] for prompt in prompts]))
