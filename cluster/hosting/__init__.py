"""Getting a Ray, room on it, and the code to its workers."""
