"""Collectors: each turns the weights of policies into a rollout."""
