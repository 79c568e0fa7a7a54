"""Saving envs in mid-episode, restoring them, and proving that they are as they were.

`snapshots` is the entry. `save` and `load` turn envs into plain data and back, and `fingerprint` checks the
result by a walk of its own. Pickle is no use here: it is unsafe to open, and silently wrong for MuJoCo.
"""
