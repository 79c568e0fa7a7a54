import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import FrameStackObservation
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.extend import NStepAdder, Segment, SegmentAdder
from covey.learners.replay.shard import Shard, ShardSpec
from tests.envs import Alternating, Counter, Faulty, Pixels, SameArray, vector_of
from tests.helpers import rollouts

WAYS = [None, *AutoresetMode]
CUTS = st.lists(st.integers(1, 9), min_size=1, max_size=6)


def in_way(make, way):
    return make if way is None else vector_of(make, way)


def fill(collected, spaces, n=1, gamma=0.5, capacity=1_000):
    count, depth, stacked = collected[0].valid.shape[1], spaces.frame_stack, tuple(spaces.parts)
    adder = NStepAdder(np.arange(count), n, gamma, depth, stacked)
    shard = Shard(ShardSpec(capacity, count, 0, depth=depth, stacked=stacked))
    for round_, rollout in enumerate(collected):
        shard.stage(round_, 0, adder.add(rollout))
        shard.commit(round_)
    return shard


def contents(shard):
    ring = shard.table.ring
    items = ring.read(ring.oldest, ring.added)
    for name, column in (("observation", "frame"), ("next", "next_frame")):
        items[name] = shard.frames.get(items["stream"], items[column])[0].get("observation", [])
    return items


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("terminates", [True, False])
def test_no_transition_runs_from_a_last_observation_to_a_reset(way, terminates):
    collected, spaces = rollouts(in_way(lambda: Counter(3, terminates), way), [5, 1, 6], count=3)
    items = contents(fill(collected, spaces))
    assert (items["next"] == items["observation"] + 1).all()
    assert (items["discount"] == np.where(terminates & (items["next"][:, 0] == 3), 0, 0.5)).all()
    real_steps = 3 * (9 if way is AutoresetMode.NEXT_STEP else 12)
    assert len(items["reward"]) == sum(rollout.steps for rollout in collected) == real_steps


@given(CUTS, st.sampled_from(WAYS))
def test_three_step_returns_before_a_time_limit_wherever_rounds_cut(cuts, way):
    env = in_way(lambda: Counter(4, terminates=False, rewards=[1, 2, 3, 4]), way)
    items = contents(fill(*rollouts(env, [*cuts, 6], count=1), n=3))
    assert items["reward"][:4].tolist() == [2.75, 4.5, 5, 4]
    assert items["discount"][:4].tolist() == [0.125, 0.125, 0.25, 0.5]
    assert items["next"][:4, 0].tolist() == [3, 4, 4, 4]


def test_no_return_mixes_two_episodes():
    for rounds in range(1, 25):
        items = contents(fill(*rollouts(Alternating, [5] * rounds), n=3, gamma=1.0, capacity=17))
        lengths = (items["next"] - items["observation"])[:, 0]
        assert ((items["reward"] == 0) | (items["reward"] == 100 * lengths)).all()
    assert 0 < np.count_nonzero(items["reward"]) < 17


@pytest.mark.parametrize("way", WAYS)
def test_an_env_that_reuses_its_array_is_stored_as_it_was(way):
    log = []
    collected, spaces = rollouts(in_way(lambda: SameArray(log), way), [7, 7], count=1)
    log = log[1:]  # The probe's reset.
    pairs = [(before, after) for (_, before), (count, after) in zip(log, log[1:], strict=False) if count]  # noqa: RUF007
    items = contents(fill(collected, spaces))
    assert list(zip(items["observation"][:, 0].tolist(), items["next"][:, 0].tolist(), strict=True)) == pairs


class Diary(gym.Wrapper):
    """Writes down each episode as the env itself saw it."""

    def __init__(self, env, diaries):
        super().__init__(env)
        self.episodes = []
        diaries.append(self.episodes)

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        self.episodes.append({"observations": [observation.copy()], "rewards": [], "terminated": False})
        return observation, info

    def step(self, action):
        result = super().step(action)
        self.episodes[-1]["observations"].append(result[0].copy())
        self.episodes[-1]["rewards"].append(result[1])
        self.episodes[-1]["terminated"] = result[2]
        return result


def plain_transitions(episodes, n, gamma):
    for episode in episodes:
        rewards, observations = episode["rewards"], episode["observations"]
        for start in range(len(rewards)):
            stop = min(start + n, len(rewards))
            total = sum(gamma**k * reward for k, reward in enumerate(rewards[start:stop]))
            discount = 0 if episode["terminated"] and stop == len(rewards) else gamma ** (stop - start)
            yield observations[start].tobytes(), observations[stop].tobytes(), total, discount


@given(CUTS, st.sampled_from(WAYS), st.integers(1, 5), st.integers(1, 4), st.integers(1, 60), st.booleans())
def test_replay_holds_what_a_plain_loop_makes_of_the_envs_own_diary(cuts, way, n, depth, capacity, zeros):
    diaries = []

    def make():
        return Diary(
            FrameStackObservation(Pixels(), depth, padding_type="zero" if zeros else "reset"), diaries
        )

    collected, spaces = rollouts(in_way(make, way), [*cuts, 8], count=3)
    spaces.frame_stack = depth
    kept, everything = (contents(fill(collected, spaces, n, capacity=size)) for size in (capacity, 1_000))
    for name, column in kept.items():
        assert np.array_equal(column, everything[name][-capacity:])
    for stream, episodes in enumerate(diaries[-3:]):
        rows = np.flatnonzero(everything["stream"] == stream)
        columns = (everything[name][rows] for name in ("observation", "next", "reward", "discount"))
        stored = [
            (a.tobytes(), b.tobytes(), reward, discount)
            for a, b, reward, discount in zip(*columns, strict=True)
        ]
        expected = list(plain_transitions(episodes, n, 0.5))
        assert stored == expected[: len(stored)]
        assert len(expected) - len(stored) < n


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cuts", [[20], [6, 14], [5, 15], [7, 13]])
def test_no_transition_spans_a_crash(way, cuts):
    collected, spaces = rollouts(in_way(lambda: Faulty("raise", at=7), way), cuts)
    items = contents(fill(collected, spaces, n=3, gamma=1.0))
    assert (items["next"] == np.minimum(items["observation"] + 3, 6)).all()
    assert (items["reward"] == (items["next"] - items["observation"])[:, 0]).all()
    assert (items["discount"] == 1).all()
    for segment in map(SegmentAdder().add, collected):
        assert (
            segment.bootstrap["observation"] == segment.inputs["observation"][segment.truncated] + 1
        ).all()
        assert segment.truncated[segment.valid & (segment.inputs["observation"][..., 0] == 5)].all()


@given(st.integers(1, 12), st.sampled_from(WAYS), st.booleans())
def test_joined_segments_bootstrap_from_the_true_successors(length, way, terminates):
    makers = [lambda: Counter(3, terminates), lambda: Counter(4, False, offset=50)]
    segment = Segment.join(
        [SegmentAdder().add(rollouts(in_way(make, way), [length])[0][0]) for make in makers]
    )
    seen = segment.inputs["observation"][..., 0]
    successors = np.roll(seen, -1, axis=0)
    successors[segment.truncated] = segment.bootstrap["observation"][:, 0]
    needs_successor = segment.valid & ~segment.terminated
    assert (successors == seen + 1)[needs_successor].all()


def test_a_stacked_atari_sized_transition_takes_under_8_kb():
    def make():
        return FrameStackObservation(Pixels(side=84, longest=400), 4)

    shard = fill(*rollouts(make, [50] * 40), n=3, capacity=2_000)
    rings = [shard.table.ring, *shard.frames.rings.values()]
    assert shard.table.is_full
    assert sum(ring.sizes(ring.oldest).sum() for ring in rings) / 2_000 <= 8_000
    assert shard.sample(2, 3).next_inputs["observation"].shape == (2, 3, 4, 84, 84)


def test_a_stack_is_never_guessed_and_a_false_declaration_is_caught(train):
    def make():
        return Pixels(side=4)

    assert rollouts(make, [1])[1].frame_stack == 1
    with pytest.raises(covey.EnvError, match="did not shift it by one frame"):
        train("dqn", make, frame_stack=4, steps=100)
    with pytest.raises(covey.ConfigError, match=r"has shape \(4, 4\)"):
        train("dqn", make, frame_stack=3, steps=100)
