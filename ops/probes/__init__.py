"""These modules measure what a linear model can read from the labels, and how much a policy leans on them."""
