"""The label server, the local pages, and the guard in front of Dagster's and MLflow's UIs."""
