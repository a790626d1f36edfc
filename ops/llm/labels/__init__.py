"""A label is the hidden state that a model has for a prompt. Labels are computed, checked and stored here."""
