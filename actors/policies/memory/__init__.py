"""The recurrent core of a policy. Internal."""
