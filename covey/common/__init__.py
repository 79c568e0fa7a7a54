"""The lowest layer: errors, state, seeding, references, locations and settings. Internal."""
