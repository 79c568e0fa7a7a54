"""Ranges at the edge of what a float holds."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.cluster.studies.space import SweepConfig, combinations, read_space


@pytest.mark.parametrize(
    ("varied", "cause"),
    [
        ("env-arg.x=-1e308..1e308", "its ends must lie between -1e+300 and 1e+300"),
        ("env-arg.x=-1.5e308..1.5e308", "must lie between"),
        ("learning-rate=1..1e999:log", "must lie between"),
        ("env-arg.x=0..inf", "each end must be a number"),
        ("env-arg.x=nan..1", "each end must be a number"),
        ("env-arg.x=1e-999..1:log", "must begin above 0"),
        ("env-arg.x=100000000000000000000.0..100000000000000000001", "too close"),
        ("env-arg.x=0..1e99999999", "The range env_args.x"),
    ],
)
def test_a_range_that_cannot_be_drawn_from_gets_one_sentence(command, varied, cause):
    status, output = command(f"sweep ppo CartPole-v1 --trials 2 --dir study --vary {varied}")
    assert (status, output.count("\n"), os.listdir()) == (2, 1, []), output
    assert output.startswith("Error: The range ") and cause in output


ENDS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**310), 10**310)


@settings(max_examples=300)
@given(ENDS, ENDS, st.sampled_from(["", ":log"]))
def test_any_range_is_refused_or_gives_draws_within_it(one, other, scale):
    low, high = sorted([one, other])
    try:
        space = read_space(SweepConfig(vary={"env_args.x": f"{low}..{high}{scale}"}, trials=3), {})
    except covey.ConfigError:
        assert low == high or max(-low, high) >= 2**53 or (scale and low <= 0)
        return
    drawn = [cell["env_args.x"] for cell in combinations(space, 3, seed=0)]
    assert drawn and all(float(low) <= float(value) <= float(high) for value in drawn)
