"""What is put around an env as it is made: the user's wrappers, and covey's own."""
