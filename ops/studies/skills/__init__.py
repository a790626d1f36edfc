"""Skills as small programs, written by hand or by a language model, and the experts that learn them."""
