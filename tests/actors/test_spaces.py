import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.actors.moments import Moments
from covey.actors.spaces.actions import Choices, Continuous
from covey.actors.spaces.observations import BadValue
from covey.extend import Spaces, to_tensors

SHAPES = st.lists(st.integers(1, 4), max_size=3).map(tuple)
DISCRETE = st.builds(spaces.Discrete, st.integers(1, 6), start=st.integers(-5, 5))
MULTI = st.lists(st.tuples(st.integers(1, 5), st.integers(-3, 3)), min_size=1, max_size=4).map(
    lambda pairs: spaces.MultiDiscrete([n for n, _ in pairs], start=[start for _, start in pairs])
)
BITS = st.builds(spaces.MultiBinary, st.integers(1, 4))
BOXES = st.builds(
    spaces.Box,
    st.sampled_from([-np.inf, -3]),
    st.just(9),
    SHAPES,
    st.sampled_from([np.float32, np.float64, np.int16]),
)
NESTED = st.recursive(
    DISCRETE | MULTI | BITS | BOXES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zyx"), inner, min_size=1).map(
            lambda fields: spaces.Dict(list(fields.items()))
        )
    ),
    max_leaves=6,
)


def encoded(described, observation):
    inputs = described.empty(1)
    described.write(inputs, 0, observation, None)
    described.check(inputs)
    return covey.PPO(hidden=[2]).policy(described).encode(to_tensors(inputs))


@given(NESTED)
def test_the_encoding_is_gymnasiums_own_flattening(space):
    space.seed(0)
    observation = space.sample()
    flat = torch.cat([part.flatten() for part in encoded(Spaces(space, spaces.Discrete(2)), observation)])
    assert flat.numpy() == pytest.approx(spaces.flatten(space, observation).astype(np.float32))


@given(NESTED, DISCRETE | MULTI | BOXES)
def test_spaces_survive_strict_json(observation_space, action_space):
    described = Spaces(observation_space, action_space)
    again = Spaces.from_json(json.loads(json.dumps(described.to_json(), allow_nan=False)))
    assert again.to_json() == described.to_json()
    assert list(again.parts) == list(described.parts)
    assert again.action_space == action_space


@given(DISCRETE | MULTI | BITS, st.integers(0, 1_000))
def test_a_sampled_action_is_in_its_space_and_obeys_a_gymnasium_mask(space, seed):
    generator, choices = np.random.default_rng(seed), Choices(space)
    flags = [(np.arange(n) == generator.integers(n)).astype(np.int8) for n in choices.sizes]
    mask = {spaces.Discrete: flags[0], spaces.MultiDiscrete: tuple(flags)}.get(
        type(space), np.int8([f[-1] for f in flags])
    )
    policy = covey.PPO(hidden=[2]).policy(Spaces(spaces.Box(0, 1), space, masked=True))
    inputs = to_tensors(
        {"observation": np.zeros((1, 1), np.float32), "action_mask": choices.read_mask(mask)[None]}
    )
    action, extras = policy(
        inputs, policy.explore(torch.tensor(generator.normal(size=(1, choices.size))), None).float()
    )
    (decoded,) = choices.decode(action.numpy())
    assert space.contains(decoded)
    assert np.array_equal(decoded, space.sample(mask))
    assert extras["log_prob"].item() == 0


def test_samples_follow_the_distribution_and_its_log_probabilities():
    policy = covey.PPO(hidden=[2]).policy(Spaces(spaces.Box(0, 1), spaces.MultiDiscrete([3, 2])))
    chances = torch.tensor([0.1, 0.3, 0.6, 0.8, 0.2])
    policy.head.bias.data = chances.log()
    inputs = {"observation": torch.zeros(40_000, 1)}
    noise = torch.randn(40_000, 5, generator=torch.Generator().manual_seed(0))
    action, extras = policy(inputs, policy.explore(noise, None))
    assert torch.cat([column.bincount() for column in action.T]) / 40_000 == pytest.approx(chances, abs=0.01)
    log_prob, entropy, _ = policy.assess(inputs, action)
    assert torch.equal(log_prob, extras["log_prob"])
    assert torch.allclose(log_prob.exp(), chances[action[:, 0]] * chances[3 + action[:, 1]])
    assert entropy[0].item() == pytest.approx(-(chances * chances.log()).sum().item())


def test_the_gaussian_stores_its_unclipped_sample():
    policy = covey.PPO(hidden=[2], initial_std=2).policy(Spaces(spaces.Box(0, 1), spaces.Box(0, 10, (2,))))
    inputs, noise = {"observation": torch.zeros(1, 1)}, torch.tensor([[3.0, -0.25]])
    action, extras = policy(inputs, noise)
    reference = torch.distributions.Normal(0.0, 2.0)
    log_prob, entropy, _ = policy.assess(inputs, action)
    assert action[0].tolist() == pytest.approx([6, -0.5])
    assert policy.spaces.actions.decode(action.detach().numpy())[0] == pytest.approx([10, 2.5])
    assert [extras["log_prob"].item(), log_prob.item()] == pytest.approx(
        [reference.log_prob(action).sum().item()] * 2
    )
    assert entropy.item() == pytest.approx(2 * reference.entropy().item())


@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
def test_epsilon_greedy_explores_evenly_among_the_legal_actions(epsilon):
    policy = covey.DQN(hidden=[2], dueling=False).policy(
        Spaces(spaces.Box(0, 1), spaces.Discrete(4), masked=True)
    )
    policy.head.weight.data[:], policy.head.bias.data[:] = 0, torch.tensor([1e6, 99, 1, -1e6])
    inputs = {
        "observation": torch.zeros(40_000, 1),
        "action_mask": torch.tensor([False, True, True, True]).expand(40_000, 4),
    }
    noise = torch.randn(40_000, 4, generator=torch.Generator().manual_seed(0))
    action, _ = policy(inputs, policy.explore(noise, torch.full((40_000,), float(epsilon))))
    assert 0 not in action
    assert (action.bincount(minlength=4)[1:] / 40_000).tolist() == pytest.approx(
        [1 - epsilon * 2 / 3, epsilon / 3, epsilon / 3], abs=0.01
    )


def test_unbounded_and_whole_number_actions():
    open_ended = Continuous(spaces.Box(np.float32([-np.inf, 0, -1]), np.float32([np.inf, np.inf, 3])))
    assert open_ended.decode(np.array([[-7, 7, 7], [7, -7, 0]])).tolist() == [[-7, 8, 3], [7, 0, 1]]
    assert Continuous(spaces.Box(0, 4, (1,), np.int64)).decode(np.array([[-2], [0.3], [2]])).tolist() == [
        [0],
        [3],
        [4],
    ]


@pytest.mark.parametrize(
    "shape", [(84, 84, 3), (4, 84, 84), (210, 160, 3), (10, 10, 4), (5, 5, 20), (16, 300), (2, 20, 24, 3)]
)
def test_an_image_stays_bytes_and_gets_a_cnn_that_fits(shape):
    described = Spaces(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))
    inputs, policy = described.empty(2), covey.DQN().policy(described)
    assert inputs["observation"].dtype == np.uint8
    assert any(isinstance(module, torch.nn.Conv2d) for module in policy.modules())
    assert policy.value(to_tensors(inputs)).shape == (2,)
    assert sum(parameter.numel() for parameter in policy.parameters()) < 3_000_000


def test_channels_first_and_last_are_the_same_picture():
    picture = np.random.default_rng(0).integers(256, size=(3, 8, 9), dtype=np.uint8)
    for raw in (picture, picture.transpose(1, 2, 0)):
        (seen,) = encoded(Spaces(spaces.Box(0, 255, raw.shape, np.uint8), spaces.Discrete(2)), raw)
        assert seen[0].numpy() == pytest.approx(picture / 255)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (spaces.Dict(note=spaces.Text(5)), spaces.Discrete(2), "observation.note is a Text space"),
        (spaces.Sequence(spaces.Discrete(2)), spaces.Discrete(2), "Sequence"),
        (spaces.Discrete(2), spaces.Text(3), "action space is a Text"),
        (spaces.Discrete(2), spaces.Dict(say=spaces.Tuple([spaces.Text(3)])), "action.say.0 is a Text"),
        (spaces.Discrete(2), spaces.Dict(), "is empty"),
        (spaces.Discrete(2), spaces.Dict(none=spaces.Box(0, 1, (0,))), "action.none holds no values"),
        (spaces.Discrete(2), spaces.Dict({(1, 2): spaces.Discrete(2)}), "Use strings or whole numbers"),
        (spaces.Discrete(10**9), spaces.Discrete(2), "the limit is"),
        (spaces.Discrete(2), spaces.Discrete(10**9), "the limit is"),
    ],
)
def test_other_spaces_are_refused_by_name(observation_space, action_space, message):
    with pytest.raises(covey.ConfigError, match=message):
        Spaces(observation_space, action_space)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Box(0, 255, (1,), np.uint8), [0.5], "cannot hold"),
        (spaces.Box(0, 255, (1,), np.uint8), [300], "cannot hold"),
        (spaces.Box(0, 1, (1,)), [1e300], "infinite"),
        (spaces.Box(0, 1, (1,)), [None], "not numeric"),
        (spaces.Box(0, 1, (2,)), 0.5, "has shape"),
        (spaces.Discrete(3, start=1), 0, "outside its space"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 1}, "observation.a is missing"),
    ],
)
def test_a_value_is_never_quietly_bent_to_fit(space, value, message):
    with pytest.raises(BadValue, match=message):
        encoded(Spaces(space, spaces.Discrete(2)), value)


@pytest.mark.parametrize(
    ("space", "mask"), [(spaces.Discrete(2), [0, -np.inf]), (spaces.MultiBinary(2), [True, False])]
)
def test_an_ambiguous_mask_is_refused(space, mask):
    with pytest.raises(BadValue):
        Choices(space).read_mask(mask)


@given(st.lists(st.lists(st.floats(990, 1_010), min_size=1, max_size=9), min_size=1, max_size=5))
def test_merged_moments_are_those_of_all_the_rows(batches):
    merged = Moments(0, np.zeros(()), np.ones(()))
    for batch in batches:
        merged = merged.merge(Moments.of(np.array(batch)))
    rows = np.concatenate(batches)
    assert tuple(merged) == pytest.approx((len(rows), rows.mean(), rows.var()), abs=1e-8)


@pytest.mark.parametrize(
    ("shape", "expected"), [((8, 8, 12), (12, 8, 8)), ((17, 9, 9), (17, 9, 9)), ((30, 5, 6), (6, 30, 5))]
)
def test_a_board_with_many_planes_keeps_its_sides_and_can_be_normalized(shape, expected):
    described = Spaces(spaces.Box(-np.inf, np.inf, shape), spaces.Discrete(2))
    policy = covey.PPO(normalize_observations=True, normalize_rewards=False).policy(described)
    assert policy.encode(to_tensors(described.empty(1)))[0].shape[1:] == expected
    assert list(policy.normalizers()) == ["observation"]


def test_a_network_with_chance_outside_its_state_dict_is_refused():
    class Fourier(torch.nn.Linear):
        def __init__(self, shape):
            super().__init__(4, 4)
            self.waves = torch.randn(shape[0], 4)

        def forward(self, values):
            return super().forward(values @ self.waves)

    with pytest.raises(covey.ConfigError, match="register_buffer"):
        covey.PPO(network=Fourier).policy(Spaces(spaces.Box(0, 1, (2,)), spaces.Discrete(2)))
