"""Looking inside a dataset: its summary, and a page to step through its episodes."""
