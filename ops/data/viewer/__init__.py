"""`craftline inspect` shows a dataset's summary, and a page on which to step through its episodes."""
