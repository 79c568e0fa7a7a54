"""Gymnasium's spaces as a policy sees them: named observation parts, and actions. Internal."""

from covey.actors.spaces.spaces import Spaces

__all__ = ["Spaces"]
