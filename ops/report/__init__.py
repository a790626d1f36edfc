"""These modules reach the verdict, and show it and other results in pages, plots and tables."""
