"""Playing by hand in a local web page."""
