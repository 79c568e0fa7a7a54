"""Many runs at once: sweeping over settings, and comparing the results."""
