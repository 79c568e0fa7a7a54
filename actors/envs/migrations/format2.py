"""Checkpoints of format 2 and before left some attributes of envs out, by name."""

from collections.abc import Iterator

from covey.actors.envs.restore.fingerprint import Fingerprint
from covey.actors.envs.restore.saved import Attribute, Saved

_LEFT_OUT = frozenset(
    """
    _cached_spec _saved_kwargs _ezpickle_args _ezpickle_kwargs screen surf clock window window_surface
    mujoco_renderer hole_img ice_img cracked_hole_img elf_images goal_img start_img cliff_img mountain_bg_img
    near_cliff_img tree_img taxi_imgs passenger_img destination_img median_horiz median_vert background_img
    """.split()  # noqa: SIM905
)


def left_out(saved: Saved, now: Fingerprint) -> Iterator[Attribute]:
    """The new envs keep their own values for these."""
    for label, owner in now.owners.items() if saved.format < 3 else ():
        stored = (saved.digests or {}).get(label, {})
        yield from ((label, name) for name in _LEFT_OUT & owner.attributes.keys() - stored.keys())


def has_cached_properties(saved: Saved) -> bool:
    """Whether those of shared objects count when the objects in them are numbered."""
    return saved.format < 3
