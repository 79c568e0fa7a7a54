import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.extend import NStepAdder, ReplaySpec, Sample, Table, importance_weights
from covey.learners.replay import shard as shard_module
from covey.learners.replay.rate_limiter import RateLimiter
from covey.learners.replay.ring import Ring
from covey.learners.replay.shard import Shard, ShardSpec
from covey.learners.replay.spec import shard_of
from covey.learners.replay.tree import SumTree
from tests.envs import Counter, Pixels
from tests.helpers import rollouts


def table_of(values, priorities=None, capacity=None, seed=0):
    table = Table(capacity or len(values), seed, None if priorities is None else 1.0)
    keys = table.add({"x": values})
    if priorities is not None:
        table.update_priorities(keys, priorities)
    return table


def test_a_table_keeps_the_newest_and_clears():
    table = Table(4, seed=0)
    table.add({"x": [0, 1, 2], "y": np.zeros((3, 2))})
    assert (table.size, table.is_full) == (3, False)
    table.add({"x": [3, 4, 5], "y": np.zeros((3, 2))})
    batch = table.sample(200)
    assert (len(table), table.is_full) == (4, True)
    assert set(batch.items["x"]) == {2, 3, 4, 5}
    assert (batch.items["x"] == batch.keys).all()
    assert batch.items["y"].shape == (200, 2)
    table.clear()
    with pytest.raises(ValueError, match="empty"):
        table.sample(1)


def test_draws_follow_the_seed():
    draws = [table_of(range(50), seed=seed).sample(20).keys.tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Table(0), "capacity must be"),
        (lambda: table_of([1]).sample(0), "batch size must be at least 1"),
        (lambda: table_of([1]).add({"x": [0.5]}), "cannot take float64"),
        (lambda: table_of([1]).add({"x": [[1]]}), r"of shape \(1,\)"),
        (lambda: table_of([1]).add({"z": [1]}), "columns are"),
        (lambda: Table(2).add({"x": [1], "y": [1, 2]}), "one length"),
        (lambda: table_of([1], [1]).update_priorities([0], [np.nan]), "finite"),
        (lambda: table_of([1]).update_priorities([0], [1]), "uniform"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@given(st.integers(1, 9), st.lists(st.integers(0, 25), max_size=8))
def test_a_ring_is_the_tail_of_a_list(capacity, batches):
    ring, everything = Ring(capacity), []
    for count in batches:
        hold, held = ring.hold(ring.oldest, ring.added), everything[-capacity:]
        ring.add({"x": np.arange(len(everything), len(everything) + count)})
        everything += range(len(everything), len(everything) + count)
        assert ring.read(ring.oldest, ring.added)["x"].tolist() == everything[-capacity:]
        assert list(hold.release().get("x", [])) == held


@given(st.integers(1, 700), st.integers(0, 10**6))
def test_the_sum_tree_matches_a_cumulative_sum(size, seed):
    generator = np.random.default_rng(seed)
    tree, plain = SumTree(size), np.zeros(size)
    for _ in range(4):
        indices = generator.integers(size, size=generator.integers(1, 60))
        values = generator.integers(0, 9, len(indices)).astype(float)
        tree.set(indices, values)
        for index, value in zip(indices, values, strict=True):
            plain[index] = value
        assert (tree.total, tree.largest) == (plain.sum(), plain.max())
        if tree.total:
            masses = generator.integers(2 * tree.total, size=50) / 2
            assert (tree.find(masses) == np.searchsorted(plain.cumsum(), masses, side="right")).all()
            assert plain[tree.find(np.array([0, tree.total]))].all()


def sample_of(table, draws):
    items, keys, probabilities = table.sample(draws)
    return Sample({}, {}, {"x": items["x"][None]}, keys[None], probabilities[None], table.mass)


def test_a_partly_filled_table_never_gives_an_empty_slot():
    priorities = 10.0 ** np.random.default_rng(0).uniform(-8, 8, 100)
    sample = sample_of(table_of(range(100), priorities, capacity=500), 1_000_000)
    assert sample.keys.max() < 100
    assert np.isfinite(importance_weights([sample], 1.0)).all()


def test_draws_are_in_proportion_to_priority():
    keys = table_of(range(4), [1, 2, 3, 4]).sample(200_000).keys
    assert np.bincount(keys) / len(keys) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.005)


@pytest.mark.parametrize("split", [[[1, 2, 3, 4]], [[1], [2, 3, 4]], [[1, 2, 3], [4]]])
@pytest.mark.parametrize(("exponent", "expected"), [(1.0, 2.5), (0.0, 3.0)])
def test_weights_make_uneven_shards_count_as_one_table(split, exponent, expected):
    samples = [sample_of(table_of(values, values), 100_000 + 50_000 * len(values)) for values in split]
    weights = importance_weights(samples, exponent)
    values = np.concatenate([sample.items["x"] for sample in samples], axis=1)
    assert (weights * values).sum() / weights.sum() == pytest.approx(expected, abs=0.01)


def test_weights_correct_uniform_shards_of_different_sizes():
    samples = [sample_of(table_of(values), 100) for values in ([0.0], [1.0, 1.0, 1.0])]
    weights = importance_weights(samples, 0.0)[0]
    assert weights[100:].sum() / weights.sum() == pytest.approx(0.75)


def test_an_outlier_priority_is_forgotten_once_its_heirs_are_updated():
    table = table_of([0, 1], [1e6, 2], capacity=10)
    heir = table.add({"x": [2]})
    assert table.masses()[-1] == 1e6
    table.update_priorities([0, *heir], [3, 1])
    table.add({"x": [3]})
    assert table.masses().tolist() == [3, 2, 1, 3]


def test_an_outlier_priority_is_forgotten_once_it_is_evicted():
    table = table_of([0, 1], [1e6, 2])
    table.add({"x": [2]})
    assert table.masses().tolist() == [2, 2]


def test_a_late_priority_cannot_hit_the_item_that_took_the_slot():
    table = table_of(range(32), [1] * 32, capacity=100)
    drawn = table.sample(64).keys
    for _ in range(4):
        table.add({"x": range(32)})
    table.update_priorities(drawn, np.full(64, 50.0))
    assert table.masses().tolist() == [1] * 100


def pushes(env, lengths, count=2, n=1, first_stream=0, **args):
    collected, spaces = rollouts(env, lengths, count, seed=first_stream, **args)
    adder = NStepAdder(first_stream + np.arange(count), n, 0.5, spaces.frame_stack, tuple(spaces.parts))
    return [adder.add(rollout) for rollout in collected]


def test_a_push_delivered_twice_is_stored_once():
    shard, (push,) = Shard(ShardSpec(100, 2, seed=0)), pushes(Counter, [5])
    shard.stage(0, 0, push)
    shard.stage(0, 0, push)
    shard.commit(0)
    shard.stage(0, 0, push)
    assert shard.table.size == 10
    assert not shard._staged


def test_pushes_are_committed_in_actor_order_however_they_arrive():
    shard = Shard(ShardSpec(100, 2, seed=0))
    for actor in (1, 0):
        shard.stage(0, actor, pushes(Counter, [3], count=1, first_stream=actor)[0])
    shard.commit(0)
    assert shard.table.ring.read(0, 6)["stream"].tolist() == [0, 0, 0, 1, 1, 1]


def test_envs_feed_shards_in_contiguous_blocks():
    assert shard_of(np.arange(8), 8, 3).tolist() == [0, 0, 0, 1, 1, 1, 2, 2]


def test_a_snapshot_is_of_its_own_moment_and_costs_what_changed(monkeypatch):
    monkeypatch.setattr(shard_module, "PIECE_BYTES", 500)
    stream = iter(enumerate(pushes(Pixels, [10] * 9)))
    shard = Shard(ShardSpec(60, 2, seed=0))

    def advance(rounds):
        for _ in range(rounds):
            round_, push = next(stream)
            shard.stage(round_, 0, push)
            shard.commit(round_)

    advance(4)
    state, expected = shard.snapshot({}), shard.table.ring.read(20, 80)
    advance(4)  # Overwrites every row before the checkpoint comes for them.
    pieces = [shard.piece(index)["spans"] for index in range(len(state["pieces"]))]
    assert (
        max(sum(rows.nbytes for span in spans for rows in span["rows"].values()) for spans in pieces) <= 500
    )
    rewards = [span["rows"]["reward"] for spans in pieces for span in spans if span["ring"] == "items"]
    assert np.concatenate(rewards).tolist() == expected["reward"].tolist()

    saved_until = {ring: stop for ring, (_, stop) in shard.snapshot({})["live"].items()}
    advance(1)
    spans = [span for piece in shard.snapshot(saved_until)["pieces"] for span in piece]
    assert sum(stop - start for ring, start, stop in spans if ring == "items") == 20


@given(st.lists(st.integers(0, 300), max_size=30), st.sampled_from([0.25, 1, 8]), st.integers(1, 64))
def test_the_credit_keeps_the_replay_ratio(rounds, ratio, batch_size):
    spec, limiter, updates = ReplaySpec(1_000, batch_size, ratio, warmup=100), RateLimiter(), 0
    for inserts in rounds:
        limiter.earn(spec, inserts)
        updates += limiter.spend(spec, [1])
    assert updates == max(0, sum(rounds) - 100) * ratio // batch_size
