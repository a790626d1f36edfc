"""What exists and what it is made from: each study declares its assets, and the planner fingerprints them."""
