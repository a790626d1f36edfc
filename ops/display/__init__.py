"""These modules show results to people: in a page, in the terminal, or as files for a paper."""
