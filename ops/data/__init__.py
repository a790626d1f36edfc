"""Datasets: shards of trajectories and their returns, and ways to import, record, export and view them."""
