"""Policies with memory: recurrent cells, and the built-in policies around them. Internal."""
