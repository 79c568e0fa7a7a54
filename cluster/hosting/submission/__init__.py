"""Sending a command to a cluster as a job: what is uploaded, and the client that follows the job."""
