"""The skills study trains one network for each task of a small program, which a person or a language model writes.

A *skill* is a Python module that lists a chain of *tasks*, each with a test of success and a reward. The network that
learns a task is its *expert*, and later skills reuse earlier experts.
"""
