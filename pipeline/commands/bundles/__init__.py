"""A bundle is one zip file with a result and all that made it, to be taken into another home."""
