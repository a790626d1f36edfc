"""Craftax and Craftax-Classic: the games, their frames, and their observations decoded into scenes."""
