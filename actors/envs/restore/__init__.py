"""Saving envs in mid-episode, restoring them, and checking that they are as they were.

`snapshots` saves and `restoring` restores. `save` and `load` turn envs into plain data and back, and
`fingerprint` checks the result by a walk of its own. `audit` finds what is inexact even without a resume.
Pickle is no use here: it is unsafe to open, and silently wrong for MuJoCo.
"""
