"""AWR and behaviour cloning are written in torch, and fed from the store. Start from `awr.py`."""
