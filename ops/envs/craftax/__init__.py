"""Craftax and Craftax-Classic are played and drawn here, and their observations are decoded into scenes."""
