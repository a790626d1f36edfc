"""These modules tell MLflow of stored results, record what it and Dagster have been told, and guard their databases."""
