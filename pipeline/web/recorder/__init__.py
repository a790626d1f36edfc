"""`craftline record`: playing by hand in a local web page."""
