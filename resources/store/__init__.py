"""The store holds immutable, checksummed artifacts. These modules define it, and the file formats inside it.

An *artifact* is the folder of files that one step of the pipeline has built.
"""
