"""`covey check`: what random play shows of an env."""
