"""Learning a reward from comparisons of clips, and a policy from that reward."""
