"""Each module here does the work of one command. `pipeline.cli` parses the command line and prints the result."""
