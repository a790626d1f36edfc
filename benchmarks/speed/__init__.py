"""`make bench` runs these benchmarks, each of which times Craftline beside the usual way of doing the same work."""
