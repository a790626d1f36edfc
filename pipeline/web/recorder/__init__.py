"""The recorder is the local web page on which a person plays Craftax for `craftline record`."""
