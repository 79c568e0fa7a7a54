"""Saving envs in mid-episode, restoring them, and checking that they are as they were.

`snapshots` saves and `restoring` restores. `save` and `load` turn envs into plain data and back by way of the
`codecs`, and `fingerprint` checks the result. `audit` finds what is inexact even without a resume.
Pickle is no use here: it is unsafe to open, and silently wrong for MuJoCo.
"""
