"""Each module here writes a dataset in another tool's format, by streaming its episodes into an empty folder."""
