import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from covey.extend import RolloutBuffer, clipped_surrogate, gae, n_step_returns
from covey.learners.losses.ppo import clipped_value_loss

STEPS = st.lists(
    st.tuples(st.integers(-5, 5), st.sampled_from(["on", "on", "terminated", "truncated"])),
    min_size=1,
    max_size=12,
)


def columns(steps):
    ends = np.array([end for _, end in steps])
    return [float(reward) for reward, _ in steps], ends == "terminated", ends == "truncated"


def test_gae_of_a_terminated_episode():
    advantages = gae(
        [1, 0.5, 0.3, 0.8], [0.5, 0.4, 0.3, 0.6], [0.4, 0.3, 0.6, 99], [0, 0, 0, 1], [0] * 4, 0.99, 0.95
    )
    assert advantages == pytest.approx([1.961177, 1.132565, 0.7821, 0.2], abs=1e-6)


def test_gae_bootstraps_at_a_time_limit():
    assert gae([1], [0.5], [10], [False], [True], 0.99, 0.95) == pytest.approx([10.4])


def test_gae_takes_whole_numbers():
    assert gae([1, 1], [0, 0], [0, 0], [0, 0], [0, 0], 1, 0.5) == pytest.approx([1.5, 1])


def test_arrays_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match="one shape"):
        gae([1, 2], [[1], [2]], [1, 2], [0, 0], [0, 0], 0.9, 0.9)


@given(STEPS, st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_decayed_sum_of_errors_within_an_episode(steps, gamma, decay):
    rewards, terminated, truncated = columns(steps)
    values, next_values = np.random.default_rng(0).normal(size=(2, len(steps)))
    expected = np.zeros(len(steps))
    for start in range(len(steps)):
        for step in range(start, len(steps)):
            error = rewards[step] + gamma * next_values[step] * (not terminated[step]) - values[step]
            expected[start] += (gamma * decay) ** (step - start) * error
            if terminated[step] or truncated[step]:
                break
    assert gae(rewards, values, next_values, terminated, truncated, gamma, decay) == pytest.approx(expected)


@given(STEPS, st.floats(0, 1), st.integers(1, 15))
def test_n_step_returns_match_a_plain_loop(steps, gamma, n):
    rewards, terminated, truncated = columns(steps)
    found = n_step_returns(rewards, terminated, truncated, gamma, n)
    for start in range(len(steps)):
        last = start
        while last + 1 < min(start + n, len(steps)) and not (terminated[last] or truncated[last]):
            last += 1
        length = last - start + 1
        assert found.lengths[start] == length
        assert found.returns[start] == pytest.approx(
            sum(gamma**k * rewards[start + k] for k in range(length))
        )
        assert found.discounts[start] == pytest.approx(0 if terminated[last] else gamma**length)


def test_the_surrogate_has_no_gradient_beyond_the_clip():
    ratio = torch.tensor([1.0, 1.5], requires_grad=True)
    loss = clipped_surrogate(ratio, torch.ones(2), 0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1, -1.2])
    assert ratio.grad.tolist() == [-1, 0]


def test_a_value_gains_nothing_beyond_its_clip():
    value, old, target = torch.tensor([0.1, 0.9]), torch.zeros(2), torch.ones(2)
    assert clipped_value_loss(value, old, target, 0.2).tolist() == pytest.approx([0.81, 0.64])
    assert clipped_value_loss(value, old, target, 0).tolist() == pytest.approx([0.81, 0.01])


def test_a_rollout_buffer_fills_refuses_more_and_empties():
    buffer = RolloutBuffer(3)
    step = {"value": 0, "next_value": 0, "terminated": False, "truncated": False, "action": [1, 2]}
    buffer.add(reward=1, **step)
    buffer.add(reward=0.5, **step)
    assert (buffer.size, buffer.capacity, buffer.is_full) == (2, 3, False)
    assert buffer.advantages(0.5, 1).tolist() == [1.25, 0.5]
    buffer.add(reward=2, **step)
    assert buffer.is_full
    with pytest.raises(OverflowError, match="3 of 3"):
        buffer.add(reward=3, **step)
    taken = buffer.take()
    assert taken["reward"].tolist() == [1, 0.5, 2]
    assert taken["action"].shape == (3, 2)
    assert len(buffer) == len(buffer.advantages(0.5, 1)) == 0
    buffer.add(reward=7, **step)
    assert taken["reward"].tolist() == [1, 0.5, 2]
    buffer.clear()
    assert buffer.size == 0
    with pytest.raises(ValueError, match="missing: reward"):
        buffer.add(**step)
