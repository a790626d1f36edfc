"""An experiment file is read here, checked against the schema, and expanded into the variants of its sweep."""
