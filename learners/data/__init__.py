"""Recorded experience: its Parquet form, and learning from it. Internal."""
