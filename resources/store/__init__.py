"""The store holds immutable, checksummed artifacts. These modules define it, and the file formats inside it."""
