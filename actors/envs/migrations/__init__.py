"""The envs in checkpoints of earlier formats."""
