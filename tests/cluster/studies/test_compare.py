"""`covey compare`, and `covey status` on a folder. Most runs here are written by hand."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import covey
from covey.cluster.studies import comparison
from covey.cluster.studies.statistics import Curve, band, interval, t_quantile
from covey.common.settings.config_file import format_config
from tests.helpers import ROOT

EVAL = "eval/episodic_return"


def write_run(folder, scores, state="finished", tag=EVAL, **settings):
    """It has a score every 100 steps, and makes 100 steps a second."""
    folder.mkdir(parents=True)
    config = {"algorithm": "ppo", "env": "CartPole-v1", "steps": 300, **settings}
    (folder / "config.toml").write_bytes(format_config(config))
    status = {"state": state, "reason": "why", "steps": 100 * len(scores), "wall_time": len(scores)}
    (folder / "status.json").write_text(json.dumps(status))
    with (folder / "metrics.jsonl").open("w") as file:
        for second, score in enumerate(scores, 1):
            print(json.dumps({"step": 100 * second, "wall_time": second, "losses/entropy": 1}), file=file)
            print(json.dumps({"step": 100 * second, "wall_time": second + 0.5, tag: score}), file=file)


@pytest.fixture
def study(tmp_path):
    for seed in (1, 2, 3):
        write_run(tmp_path / f"study/low/{seed}", [0, 1, seed], seed=seed, gamma=0.9, inline=seed == 1)
        write_run(tmp_path / f"study/high/{seed}", [0, 5, 10 * seed], seed=seed, gamma=0.99)
    return tmp_path / "study"


@pytest.fixture
def lines(monkeypatch):
    drawn = []
    monkeypatch.setattr(comparison, "draw", lambda lines, *_: drawn.extend(lines))
    return drawn


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (9, 2.262), (100, 1.984)])
def test_students_t_is_that_of_the_tables(freedom, tabled):
    assert t_quantile(0.975, freedom) == pytest.approx(tabled, abs=1e-3)


def test_groups_differ_in_what_is_learned_and_have_an_interval_over_seeds(study):
    high, low = covey.compare(study).groups
    assert (high.settings, high.seeds, high.score, high.wall_time) == ({"gamma": 0.99}, [1, 2, 3], 20, 3)
    assert (low.settings, low.scores) == ({"gamma": 0.9}, [1, 2, 3])
    assert low.interval == pytest.approx((2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)
    assert interval([1.0]) is None


def test_the_command_prints_a_table_or_json_and_counts_a_run_once(command, study):
    status, output = command("compare study study/low")
    assert status == 0
    assert output.splitlines()[0].split() == ["gamma", "seeds", "score", "95%", "interval", "steps", "time"]
    assert output.splitlines()[1].split()[:3] == ["0.99", "3", "20"]
    assert json.loads(command("compare study --json")[1])["groups"][1]["scores"] == [1, 2, 3]


def test_unfinished_runs_and_repeated_seeds_are_left_out_and_named(study):
    write_run(study / "failed", [99], "failed", seed=4, gamma=0.9)
    shutil.copytree(study / "low/1", study / "z-copy")
    low = covey.compare(study).groups[1]
    assert low.scores == [1, 2, 3]
    assert low.left_out == {str(study / "failed"): "failed", str(study / "z-copy"): "repeating a seed"}


def test_a_run_whose_last_evaluation_was_cut_short_is_not_scored_by_an_earlier_one(study):
    file = study / "low/3/status.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eval_cut_return": -30_000}))
    low = covey.compare(study).groups[1]
    assert (low.scores, low.left_out) == ([1, 2], {str(study / "low/3"): "episodes cut short"})


def test_a_group_without_a_finished_run_is_scored_at_a_shared_step_and_comes_last(study):
    write_run(study / "a", [50], "stopped", seed=1, gamma=0.5)
    write_run(study / "b", [70, 900], "stopped", seed=2, gamma=0.5)
    last = covey.compare(study).groups[-1]
    assert (last.finished, last.steps, last.score) == (False, 100, 60)


def test_another_algorithm_does_not_bring_a_column_for_each_of_its_settings(tmp_path):
    write_run(tmp_path / "a", [1], gamma=0.9)
    write_run(tmp_path / "b", [2], algorithm="dqn", n_step=2)
    assert [group.settings for group in covey.compare(tmp_path).groups] == [
        {"algorithm": "dqn"},
        {"algorithm": "ppo"},
    ]


def test_without_evaluations_the_score_is_the_last_tenth_of_the_training_return(tmp_path):
    write_run(tmp_path / "a", range(20), tag="charts/episodic_return")
    assert covey.compare(tmp_path).groups[0].score == 18.5


def test_a_band_is_one_standard_error_and_a_finished_run_keeps_its_last_value():
    curves = [Curve.of({1: 0, 2: 2}), Curve.of({1: 2, 3: 6})]
    assert np.array(band(curves, True)) == pytest.approx(np.array([[1, 2, 3], [1, 3, 4], [1, 1, 2]]))
    assert band(curves, False).x.tolist() == [1, 2]


def test_against_time_a_late_evaluation_stands_where_its_policy_was_reached(study, lines):
    covey.compare(study).plot("a.png", x="time")
    assert (lines[0].band.x.tolist(), lines[0].band.mean.tolist()) == ([1, 2, 3], [0, 5, 20])


def test_a_plot_has_a_colour_for_each_group_and_may_be_a_pdf(command, study, tmp_path):
    assert command("compare study --plot figures/a.png")[0] == 0
    pixels = np.asarray(Image.open(tmp_path / "figures/a.png").convert("RGB"))
    for colour in ((0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)):
        assert (pixels == colour).all(axis=-1).sum() > 1_000
    assert command("compare study --plot a.pdf --x time")[0] == 0
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("nowhere", "holds none"),
        ("study --plot a.jpg", "must end in .png"),
        ("study --x time", "without --plot"),
        ("study --metric losses/entrop", "Did you mean 'losses/entropy'"),
    ],
)
def test_a_mistake_is_named(command, study, flags, message):
    status, output = command(f"compare {flags}")
    assert (status, message in output) == (2, True), output


def test_the_releases_runs_are_compared_but_not_against_time(lines):
    compared = covey.compare(ROOT / "tests/fixtures/format-1")
    assert compared.groups and {group.wall_time for group in compared.groups} == {None}
    with pytest.raises(covey.ConfigError, match="before covey kept wall times"):
        compared.plot("a.png", x="time")


def test_status_lists_a_folders_runs_and_says_why_one_failed(command, study):
    write_run(study / "low/10", [1], "failed")
    (study / "other").mkdir()
    (study / "other/config.toml").write_text("theme = 'dark'")
    status, output = command("status study")
    names = [line.split()[0] for line in output.splitlines()]
    assert (status, names[4:8]) == (0, ["low/1", "low/2", "low/3", "low/10"])
    assert output.endswith("low/10 failed: why\n")
    assert len(json.loads(command("status study --json")[1])["runs"]) == 7
