"""The experiment schema, and the planner that turns an experiment into fingerprinted steps."""
