"""Sending a run's config and metrics to Weights & Biases or MLflow."""
