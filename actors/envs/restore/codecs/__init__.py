"""For each family of values, how one is taken apart and built again.

The fingerprint hashes the parts that a checkpoint stores. Stored addresses follow their order.
"""

from covey.actors.envs.restore.codecs import numeric, python  # noqa: F401  They fill `CODECS`.
