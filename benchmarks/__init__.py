"""The benchmarks measure the figures in the docs. They are not part of the installed package."""
