"""The home: the folder around the store, and its records of who planned, claimed or asked for what."""
