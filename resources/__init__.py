"""The outside world: the artifact store and its formats, the home, models, the cluster, and the trackers."""
