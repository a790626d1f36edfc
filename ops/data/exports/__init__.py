"""Datasets in the formats of other tools. Each writer streams episodes into an empty folder."""
