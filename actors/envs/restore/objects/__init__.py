"""Looking into the objects and the code of an env, without running that code."""
