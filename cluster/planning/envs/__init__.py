"""The settings that follow from the kind of env."""
