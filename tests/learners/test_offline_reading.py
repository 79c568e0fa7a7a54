import base64
import json
import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from gymnasium import spaces as gym_spaces
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from covey import ConfigError
from covey.actors.spaces import Spaces
from covey.common.state import concatenate
from covey.learners.adders import NStepAdder
from covey.learners.data.reading import read_rollouts
from tests.helpers import finish, launch

FLAT = Spaces(gym_spaces.Box(-np.inf, np.inf, (2,)), gym_spaces.Discrete(3, start=-1))
MASKED = Spaces(FLAT.observation_space, FLAT.action_space, masked=True)
BOX = Spaces(FLAT.observation_space, gym_spaces.Box(np.float32([0.3, -4]), np.float32([1.3, 4])))


def steps_of(lengths, ending="terminateds"):
    """The observation is the episode and the step, and the reward is the step plus 1."""
    return [
        {
            "obs": [float(episode), float(step)],
            "new_obs": [float(episode), step + 1.0],
            "actions": step % 3 - 1,
            "rewards": step + 1.0,
            "terminateds": ending == "terminateds" and step == length - 1,
            "truncateds": ending == "truncateds" and step == length - 1,
            "eps_id": episode,
        }
        for episode, length in enumerate(lengths)
        for step in range(length)
    ]


def written(path, steps):
    parquet.write_table(pa.Table.from_pylist(steps), path)
    return path


def everything(data, spaces=FLAT, size=None):
    pieces = []
    for rollout in read_rollouts(data, spaces, size):
        successors = rollout.next_inputs(*np.nonzero(rollout.valid))
        names = ("action", "reward", "terminated", "truncated")
        pieces.append(
            {name: column[:-1, 0] for name, column in rollout.inputs.items()}
            | {f"next {name}": column for name, column in successors.items()}
            | {name: getattr(rollout, name)[:, 0] for name in names}
            | {name: column[:, 0] for name, column in rollout.extras.items()}
        )
    return concatenate(pieces)


def n_step_items(data, size):
    adder = NStepAdder(np.array([0]), 3, 0.5)
    return concatenate([adder.add(rollout).items for rollout in read_rollouts(data, FLAT, size)])


@given(st.integers(1, 12), st.sampled_from(["truncateds", "no flag"]))
def test_n_step_returns_are_right_wherever_rollouts_cut_an_episode(size, ending):
    items = n_step_items([steps_of([4], ending), [], {}, steps_of([2])], size)
    assert items["reward"].tolist() == [2.75, 4.5, 5, 4]
    assert items["discount"].tolist() == [0.125, 0.125, 0.25, 0.5]


@given(st.permutations(steps_of([3, 1, 4, 2])), st.integers(1, 11))
def test_rows_in_any_order_keep_their_successors_and_only_true_neighbours_are_chained(steps, size):
    rows = everything([steps], size=size)
    assert rows["next observation"].tolist() == [step["new_obs"] for step in steps]
    for step, following, is_cut in zip(steps, [*steps[1:], {"obs": None}], rows["truncated"], strict=True):
        assert is_cut == (not step["terminateds"] and following["obs"] != step["new_obs"])


def test_equal_observations_do_not_chain_other_episodes_or_steps(tmp_path):
    alike = {"obs": [0, 0], "new_obs": [0, 0]}
    steps = [step | alike | {"t": step["obs"][1]} for step in steps_of([4, 4], "no flag")]
    rows = everything(written(tmp_path / "a.parquet", [steps[index] for index in (0, 5, 6, 1, 3, 2)]))
    assert rows["truncated"].tolist() == [True, False, True, True, True, True]


def test_every_way_of_writing_gives_the_same_rows(tmp_path):
    steps = steps_of([5, 1, 7, 3])
    frame = pd.DataFrame(steps).assign(note="extra", eps_id=lambda rows: rows.eps_id.astype("category"))
    frame.to_parquet(tmp_path / "pandas.parquet", row_group_size=3)
    casts = {
        "obs": pl.Array(pl.Float32, 2),
        "actions": pl.Float64,
        "terminateds": pl.Int8,
        "eps_id": pl.String,
    }
    pl.DataFrame(steps).cast(casts).write_parquet(tmp_path / "polars.parquet")
    (parts := tmp_path / "parts").mkdir()
    for index, step in enumerate(steps):
        written(parts / f"part-{index}.parquet", [step])
    written(parts / "part-empty.parquet", [])
    (parts / "_SUCCESS").touch()
    (parts / ".part-0.parquet").write_text("unfinished")
    episodes = [group.drop(columns="eps_id") for _, group in pd.DataFrame(steps).groupby("eps_id")]
    as_columns = [dict(episode) for episode in episodes]
    with_last = [
        {**episode.drop(columns="new_obs"), "obs": np.array([*episode.obs, episode.new_obs.iloc[-1]])}
        for episode in episodes
    ]
    expected = everything([steps])
    assert expected["action"][:4].tolist() == [0, 1, 2, 0]
    assert not expected["truncated"].any()
    files = [tmp_path / "pandas.parquet", tmp_path / "polars.parquet", parts, parts.as_uri()]
    for data in (*files, as_columns, with_last):
        np.testing.assert_equal(everything(data, size=4), expected)


def test_nested_observations_and_images(tmp_path):
    image = np.arange(50, dtype=np.uint8).reshape(2, 5, 5)
    space = gym_spaces.Dict(
        image=gym_spaces.Box(0, 255, image.shape, np.uint8),
        pair=gym_spaces.Tuple([gym_spaces.Discrete(2), gym_spaces.Discrete(4, start=1)]),
    )
    for pixels, pair in ((image.tolist(), [1, 4]), (image.ravel().tolist(), {"0": 1, "1": 4})):
        seen = dict.fromkeys(("obs", "new_obs"), {"image": pixels, "pair": pair})  # noqa: RUF024
        path = written(tmp_path / "a.parquet", [step | seen for step in steps_of([3])])
        rows = everything(path, Spaces(space, FLAT.action_space))
        np.testing.assert_array_equal(rows["observation.image"], [image] * 3)
        assert rows["next observation.pair.1"].tolist() == [4] * 3
    space["more"] = gym_spaces.Discrete(2)
    with pytest.raises(ConfigError, match=r"column 'obs\.more' is missing"):
        everything(path, Spaces(space, FLAT.action_space))


@pytest.mark.parametrize("as_file", [True, False])
@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("rewards", None, "is null"),
        ("rewards", np.nan, "is NaN"),
        ("rewards", 1e300, "is NaN or infinite"),
        ("obs", None, "is null"),
        ("obs", [0.0, None], "is null|is not numeric"),
        ("obs", [0.0, 1.0, 2.0], r"shape.*\(2,\)"),
        ("new_obs", [np.inf, 0.0], "is NaN or infinite"),
        ("actions", 2, r"is outside Discrete\(3, start=-1\) \(2\)"),
        ("actions", 0.5, "is outside"),
        ("terminateds", None, "is null"),
        ("action_logp", 0.5, "no log-probability"),
        ("action_logp", np.nan, "is NaN"),
        ("action_mask", [0, 0, 0], "has no legal action"),
        ("action_mask", [1, 2, 1], "neither true nor false"),
    ],
)
def test_a_bad_value_is_named_with_its_column_and_row(tmp_path, as_file, column, value, problem):
    steps = [step | {"action_logp": -1.0, "action_mask": [1, 1, 1]} for step in steps_of([9])]
    steps[6][column] = value
    data = written(tmp_path / "a.parquet", steps) if as_file else [[], steps]
    where = r"a\.parquet" if as_file else "trajectory 1"
    with pytest.raises(ConfigError, match=f"{where}, row 6, column '{column}' .*({problem})"):
        everything(data, MASKED, size=4)


def test_masks_follow_their_observations_and_forbid_illegal_actions():
    masks = [[1, 0, 1], [0, 1, 0], [0, 1, 1]]
    steps = [step | {"action_mask": mask} for step, mask in zip(steps_of([3]), masks, strict=True)]
    assert everything([steps], MASKED, size=2)["next action_mask"].tolist() == [*masks[1:], [1, 1, 1]]
    steps[1]["actions"] = 1
    with pytest.raises(ConfigError, match="row 1, column 'actions' is illegal"):
        everything([steps], MASKED)
    with pytest.raises(ConfigError, match="no column 'action_mask'"):
        everything([steps_of([3])], MASKED)


def test_a_clipped_action_loses_its_log_probability_unless_its_sample_was_kept():
    actions, samples = [[0.8, 2.0], [0.3, 0.0]], [[0.8, 2.0], [-0.2, 0.0]]
    steps = [s | {"actions": a, "action_logp": -1.0} for s, a in zip(steps_of([2]), actions, strict=True)]
    rows = everything([steps], BOX)
    np.testing.assert_allclose(rows["action"], [[0, 0.5], [-1, 0]], atol=1e-6)
    np.testing.assert_allclose(rows["log_prob"], [-1 + np.log(0.5 * 4), np.nan], atol=1e-6)
    steps = [step | {"unclipped_actions": sample} for step, sample in zip(steps, samples, strict=True)]
    rows = everything([steps], BOX)
    np.testing.assert_allclose(rows["action"], [[0, 0.5], [-2, 0]], atol=1e-6)
    np.testing.assert_allclose(rows["log_prob"], -1 + np.log(2), atol=1e-6)
    for action, problem in (([0.5, 0.0], "'unclipped_actions' does not give"), ([0.29, 0.0], "is outside")):
        with pytest.raises(ConfigError, match=f"row 1, .*{problem}"):
            everything([[steps[0], steps[1] | {"actions": action}]], BOX)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("as_text", [True, False])
def test_packed_observations_are_never_unpickled(tmp_path, as_text):
    packed = pickle.dumps(Trap(tmp_path / "sprung"))
    steps = [s | {"obs": base64.b64encode(packed).decode() if as_text else packed} for s in steps_of([2])]
    with pytest.raises(ConfigError, match=r"column 'obs' holds text.*output_compress_columns"):
        everything(written(tmp_path / "a.parquet", steps))
    assert not (tmp_path / "sprung").exists()


def test_data_that_cannot_be_read_says_why(tmp_path):
    table = pa.Table.from_pylist(steps_of([2]))
    parquet.write_table(table.rename_columns({"rewards": "reward"}), tmp_path / "renamed.parquet")
    newer = table.replace_schema_metadata({"covey": json.dumps({"format": 2})})
    parquet.write_table(newer, tmp_path / "newer.parquet")
    (tmp_path / "text.parquet").write_text("obs,actions")
    (tmp_path / "empty").mkdir()
    columns = {"obs": [[0, 0]] * 2, "actions": [0, 0], "rewards": [0, 0], "terminateds": [0, 1]}
    for data, problem in (
        (tmp_path / "renamed.parquet", "has no column 'rewards'. Is it 'reward'"),
        (tmp_path / "newer.parquet", "has format 2.*Upgrade covey"),
        (tmp_path / "text.parquet", "Cannot read .*text.parquet as Parquet"),
        (tmp_path / "empty", "holds no .parquet files"),
        (tmp_path / "absent", "no file or folder"),
        ([[], {}], "no steps"),
        (iter([columns]), "a list of trajectories"),
        ([[(0, 1)]], "trajectory 0 is a list that covey cannot read"),
        ([{"state": [[0, 0]], "action": [0]}], "trajectory 0 has no column 'obs'"),
        ([columns], "no column 'new_obs'"),
        ([columns | {"new_obs": [[0, 0]]}], "column 'new_obs' has 1 rows"),
    ):
        with pytest.raises(ConfigError, match=problem):
            everything(data)


def test_memory_does_not_grow_with_one_long_episode_in_one_row_group(tmp_path):
    def peak(rows):
        values = np.random.default_rng(0).random((rows + 1) * 32, np.float32)
        seen = pa.FixedSizeListArray.from_arrays(values, 32)
        columns = dict.fromkeys(("actions", "rewards", "terminateds", "truncateds", "eps_id"), [0] * rows)
        parquet.write_table(
            pa.table({"obs": seen[:-1], "new_obs": seen[1:], **columns}), tmp_path / "a.parquet"
        )
        spaces, before = Spaces(gym_spaces.Box(0, 1, (32,)), FLAT.action_space), pa.total_allocated_bytes()
        tracemalloc.start()
        try:
            arrow = [pa.total_allocated_bytes() for _ in read_rollouts(tmp_path / "a.parquet", spaces)]
            return max(arrow) - before + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200_000) < 1.3 * peak(40_000)


def test_the_reader_needs_neither_torch_nor_ray():
    script = "import sys, covey.learners.data.reading; print(sorted({'torch', 'ray'} & set(sys.modules)))"
    assert finish(launch("-c", script)).strip() == "[]"


def test_a_folder_partitioned_by_episode_and_decimal_rewards_are_read(tmp_path):
    steps = steps_of([2] * 12, "no flag")
    for step in steps:  # Only the episode tells where one ends.
        step["obs"] = step["new_obs"] = [0.0, 0.0]
    decimal = [step | {"rewards": Decimal(step["rewards"]) / 4} for step in steps]
    expected = everything([[step | {"rewards": step["rewards"] / 4} for step in steps]])
    parquet.write_to_dataset(pa.Table.from_pylist(decimal), tmp_path / "arrow", ["eps_id"])
    pl.DataFrame(decimal).write_parquet(tmp_path / "polars", partition_by="eps_id")
    assert expected["truncated"].tolist() == [False, True] * 12
    for data in (tmp_path / "arrow", tmp_path / "polars", [decimal]):
        np.testing.assert_equal(everything(data), expected)
    decimal[0]["eps_id"] = None
    parquet.write_to_dataset(pa.Table.from_pylist(decimal), tmp_path / "null", ["eps_id"])
    with pytest.raises(ConfigError, match="column 'eps_id' is null"):
        everything(tmp_path / "null")
