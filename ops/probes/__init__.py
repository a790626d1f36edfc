"""What a linear model can read from the labels, and how much a policy leans on them."""
