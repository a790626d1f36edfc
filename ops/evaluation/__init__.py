"""These modules play the fixed evaluation worlds with a policy, and compare the returns that come of it."""
