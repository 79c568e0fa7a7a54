import math
import pickle
import sys
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.cluster.checkpoints.replay import _live_part
from covey.cluster.planning.sizes import transition_bytes
from covey.cluster.planning.training import plan
from covey.common.state import decode, encode
from covey.extend import NStepAdder, Sample, SequenceAdder, Sequences
from covey.learners.replay import images
from covey.learners.replay import shard as shard_module
from covey.learners.replay.shard import ITEMS, Shard, ShardSpec
from tests.envs import Pixels
from tests.helpers import FULL_DQN, rollouts, stopped_at


class Sprites(Pixels):
    """Noise in one corner of a black screen."""

    def frame(self):
        frame = super().frame()
        frame[4:] = frame[:, 4:] = 0
        return frame


def screen():
    return FrameStackObservation(Sprites(side=48, longest=30), 2)


def noise():
    return FrameStackObservation(Pixels(side=84, longest=400), 4)


def mixed():
    """Images that compress and images that do not, beside a part that is no image."""
    parts = {
        "noise": spaces.Box(0, 255, (6, 6), np.uint8),
        "sparse": spaces.Box(0, 1, (6, 6, 2), np.float32),
        "row": spaces.Box(0, 255, (6,), np.uint8),
    }

    def observe(frame):
        sparse = np.stack([frame > 240, frame < 9], axis=2).astype(np.float32)
        return {"noise": frame, "sparse": sparse, "row": frame[0]}

    return TransformObservation(Pixels(), observe, spaces.Dict(parts))


def compressing(is_on):
    """Off, a shard holds and saves plain arrays, as it did in formats 1 and 2."""
    return patch.object(images, "SMALLEST_IMAGE", 1 if is_on else math.inf)


def sent(value):
    return pickle.loads(pickle.dumps(value))


def whole(sample):
    return {field.name: getattr(sample, field.name) for field in fields(Sample)}


@given(
    cuts=st.lists(st.integers(1, 9), min_size=3, max_size=8),
    depth=st.integers(1, 3),
    steps=st.integers(1, 4),
    sequences=st.booleans(),
    capacity=st.integers(1, 40),
    piece_bytes=st.integers(1, 3_000),
    plain_rounds=st.integers(0, 2),
    seed=st.integers(0, 99),
)
def test_draws_keep_their_bits_through_pushes_wrap_around_and_checkpoints(
    cuts, depth, steps, sequences, capacity, piece_bytes, plain_rounds, seed
):
    env = mixed if depth == 1 else lambda: FrameStackObservation(mixed(), depth)
    collected, found = rollouts(env, [8, *cuts], count=3, seed=seed)
    stacking, streams = (depth, tuple(found.parts)), np.arange(3)
    spec = ShardSpec(capacity, 3, seed, None, *stacking, Sequences(steps, 0, 1) if sequences else None)
    if sequences:
        adder = SequenceAdder(streams, steps, 1, *stacking)
    else:
        adder = NStepAdder(streams, steps, 0.5, *stacking, between=True)
    plain, shard, files, saved_until = Shard(spec), Shard(spec), [], {}

    def restored(state):
        shard = Shard(spec)
        shard.resume(state["live"][ITEMS][0], state["generator"])
        for file in files:
            spans = (_live_part(span, SimpleNamespace(**state)) for span in decode(file, "piece")["spans"])
            shard.load(sent([span for span in spans if span]))
        return shard

    def advance(shard, push, is_wired):
        shard.add(0, sent(push) if is_wired else push)
        return whole(sent(shard.sample(2, 5)))

    state = None
    for round_, rollout in enumerate(collected):
        push = adder.add(rollout)
        with compressing(False):
            expected = advance(plain, push, False)
        with compressing(round_ >= plain_rounds), patch.object(shard_module, "PIECE_BYTES", piece_bytes):
            if state:  # The shard goes on before the checkpoint has come for its rows.
                with compressing(round_ > plain_rounds):
                    np.testing.assert_equal(advance(shard, push, False), expected)
                files += [encode(shard.piece(index)) for index in range(len(state["pieces"]))]
                saved_until |= {ring: stop for piece in state["pieces"] for ring, _, stop in piece}
                shard = restored(state)
            np.testing.assert_equal(advance(shard, push, True), expected)
            state = shard.snapshot(saved_until)
    drawn = sent(shard.sample(1, 1))
    assert type(drawn) is not Sample
    assert {name: column.dtype for name, column in drawn.inputs.items()} == {
        name: column.dtype for name, column in expected["inputs"].items()
    }
    assert replace(drawn, mass=0.0).inputs is drawn.inputs


def filled(env, capacity):
    collected, found = rollouts(env, [50] * 8)
    stacking = found.frame_stack, tuple(found.parts)
    adder = NStepAdder(np.arange(2), 3, 0.5, *stacking, between=True)
    shard, pushes = Shard(ShardSpec(capacity, 2, 0, None, *stacking)), list(map(adder.add, collected))
    for push in pushes:
        shard.add(0, push)
    return shard, pushes


def held(shard):
    frames = [row for ring in shard.frames.rings.values() for row in ring.columns["observation"] if row]
    return sum(8 + sys.getsizeof(frame) for frame in frames), len(frames)


def test_images_are_small_in_pushes_shards_samples_and_pieces():
    shard, pushes = filled(screen, 300)
    small, (size, frames) = 48 * 48 / 10, held(shard)
    assert size < frames * small
    assert len(pickle.dumps(pushes[0])) < 100 * small
    assert len(pickle.dumps(shard.sample(1, 50))) < 50 * 2 * small
    assert len(shard.snapshot({})["pieces"]) == 1
    assert len(encode(shard.piece(0))) < 300 * small
    assert pushes[0].frames.columns["observation"].shape[1:] == (48, 48)


def test_noise_stays_within_the_estimate_and_the_pieces_and_a_shared_frame_travels_once(monkeypatch):
    shard, _ = filled(noise, 100)
    size, frames = held(shard)
    estimate = transition_bytes(plan({"algorithm": "dqn", "env": noise, "n_step": 3}))
    assert 84 * 84 < size / frames + shard.table.ring.row_bytes <= estimate < 1.025 * 84 * 84
    # Each frame is in the draw some 80 times.
    assert len(pickle.dumps(shard.sample(5, 100))) < size + 500 * 200
    monkeypatch.setattr(shard_module, "PIECE_BYTES", 50_000)
    sizes = [len(encode(shard.piece(index))) for index in range(len(shard.snapshot({})["pieces"]))]
    assert 49_000 < max(sizes) < 52_000  # With the file's header.


def test_images_of_another_shape_are_refused():
    shard, pushes = filled(screen, 300)
    frames = pushes[0].frames
    columns = {"observation": frames.columns["observation"].reshape(-1, 24, 96)}
    with pytest.raises(ValueError, match=r"\(48, 48\).* not .*\(24, 96\)"):
        shard.frames.add(replace(frames, columns=columns))


SMALL_RUN = FULL_DQN | {
    "env": screen,
    "normalize_observations": False,
    "steps": 384,
    "replay_capacity": 160,
    "checkpoint_every": 128,
    "rollout_steps": 8,
    "warmup_steps": 64,
    "batch_size": 16,
    "samples_per_insert": 0.25,
    "hidden": [8],
    "compile": False,
}


def replay_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder, "replay").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"memory": "gru", "sequence_length": 6, "burn_in": 2}])
def test_a_run_has_the_weights_of_one_that_does_not_compress(fresh, tmp_path, more):
    settings = SMALL_RUN | more
    player = covey.train(**fresh(**SMALL_RUN | {"steps": 128})).policy
    covey.record(player, tmp_path / "play.parquet", screen, episodes=3)
    settings["prefill"] = str(tmp_path / "play.parquet")

    def resharded():
        folder = stopped_at(256, **fresh(**settings)).dir
        return covey.resume(folder, env=screen, shards=3).weights_sha256

    with compressing(False):
        plain, plain_resharded = covey.train(**fresh(**settings)), resharded()
        begun_plain = stopped_at(256, **fresh(**settings))
    begun = stopped_at(256, **fresh(**settings))
    assert replay_bytes(begun.dir) < replay_bytes(begun_plain.dir) / 5
    for folder in (begun.dir, begun_plain.dir):
        result = covey.resume(folder, env=screen)
        assert (result.weights_sha256, result.exact) == (plain.weights_sha256, True)
    assert resharded() == plain_resharded


@pytest.mark.slow
def test_compressed_images_cross_ray_under_both_schedules(fresh, shared_ray):
    with compressing(False):
        plain = covey.train(**fresh(**SMALL_RUN))
    on_ray = SMALL_RUN | {"inline": False}
    result = covey.resume(stopped_at(256, **fresh(**on_ray)).dir, env=screen)
    assert (result.weights_sha256, result.exact) == (plain.weights_sha256, True)
    result = covey.resume(result.dir, env=screen, schedule="async", steps=640)
    assert result.updates > plain.updates
    assert replay_bytes(result.dir) < replay_bytes(plain.dir) / 2
