"""AWR and behaviour cloning in torch, fed from the store."""
