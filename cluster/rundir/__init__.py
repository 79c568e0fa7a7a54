"""A run's directory: its storage, lock, config, status, log and manifests. Internal."""
