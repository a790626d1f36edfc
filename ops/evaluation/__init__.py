"""Playing fixed worlds with a policy, and the statistics of the results."""
