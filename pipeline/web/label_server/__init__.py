"""`craftline serve` runs one labeller behind HTTP, so that many clients can share its model."""
