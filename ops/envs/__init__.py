"""Environments are the games that agents play: Craftax, Gymnasium's, envpool's and users' own.

There are two interfaces. An `Environment` (environment.py) is one world as pure JAX functions, and loading.py makes
one. A `VectorEnv` (vector.py) is many worlds stepped from Python, and make.py makes one.
"""
