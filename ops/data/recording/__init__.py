"""Games played by hand."""
