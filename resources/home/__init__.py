"""The home is the folder around the store. It also records what was planned, claimed or asked for, and by whom."""
