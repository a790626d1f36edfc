"""MLflow and Dagster's instance are two views of the store, and are kept in the home."""
