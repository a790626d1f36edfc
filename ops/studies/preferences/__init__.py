"""The preferences study learns a reward from comparisons of clips, and a policy from that reward.

Training pauses for *rounds*, in which a *teacher* says which of two *segments* of recent episodes is the better.
"""
