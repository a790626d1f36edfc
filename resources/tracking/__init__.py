"""MLflow and Dagster's instance, the two views of the store."""
