"""Envs made of random nestings. NESTINGS=500 and --hypothesis-seed=N try more of them."""

import os
from pathlib import Path

from hypothesis import event, example, given, settings
from hypothesis import strategies as st

from tests.actors.nestings import BASES, HOLDERS, LEAVES, NAMES, OPAQUE_HOLDERS, OPAQUE_LEAVES
from tests.actors.resuming import resume

ENV = f"{Path(__file__).with_name('nestings.py')}:nested"
examples = settings(
    max_examples=int(os.environ.get("NESTINGS", 20)), derandomize="NESTINGS" not in os.environ
)


def envs(leaves, holders):
    plan = st.recursive(
        st.sampled_from(list(leaves)),
        lambda inner: st.tuples(st.sampled_from(list(holders)), st.lists(inner, min_size=1, max_size=3)),
        max_leaves=8,
    )
    return st.fixed_dictionaries(
        {
            "plans": st.lists(plan, min_size=1, max_size=4),
            "spare": plan,
            "name": st.sampled_from(NAMES),
            "base": st.sampled_from(list(BASES)),
            "stops": st.lists(st.integers(1, 50), min_size=1, max_size=2),
        }
    )


@examples
@given(envs(LEAVES, HOLDERS))
@example({"plans": [("named tuple", ["int"])], "spare": "last alias", "stops": [22]})
def test_any_nesting_of_plain_things_comes_back(env):
    assert resume(ENV, **env) == (True, [])


@examples
@given(envs(OPAQUE_LEAVES | LEAVES, OPAQUE_HOLDERS | HOLDERS))
@example(
    {
        "plans": [("spooled file", ["yields"])],
        "spare": ("thread's own", ["root", "yields", "shared"]),
        "stops": [30],
    }
)
def test_no_nesting_goes_another_way_unnoticed(env):
    is_same, reasons = resume(ENV, **env)
    event(f"the same: {is_same}, exact: {not reasons}")
    assert is_same or reasons
