"""Each study declares its assets here, and the planner works out their fingerprints and what is left to build."""
