"""Running a trained model for many agents, with or without torch. Internal."""
