"""From the user's settings to a checked experiment, before anything starts. Internal."""
