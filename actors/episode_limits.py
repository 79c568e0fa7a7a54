"""How long an evaluation waits for an episode to end, where the user has set no limit."""

FIRST_LIMIT = 30_000
"""If episodes outlast this, one of them is played alone, to learn whether they end at all."""
LAST_LIMIT = 1_000_000
