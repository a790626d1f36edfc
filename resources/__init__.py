"""The outside world: the artifact store and its formats, models, MLflow and Dagster's instance."""
