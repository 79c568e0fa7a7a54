"""Users' text in the tables and plots of `covey compare`."""

import json
import warnings
from xml.etree import ElementTree

import pytest
from matplotlib import font_manager

from tests.cluster.studies.test_compare import write_run

TEXTS = ["a\x01b", "迷路", "$5 to $\\x", "<b>&", "_first", "two\nlines", "\x1b[2J", "a\ufffe"]


def write_runs(folder, values, **more):
    for number, value in enumerate(values):
        write_run(folder / str(number), [1, 2 + number], env_args={"名\x02": value}, **more)


@pytest.fixture(autouse=True)
def no_raw_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.fixture
def only_matplotlibs_fonts(monkeypatch):
    own = [font for font in font_manager.fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)


def test_an_svg_is_valid_and_has_the_text_as_text(command, tmp_path):
    write_runs(tmp_path / "study", TEXTS, tag="利益 ($)\x03")
    status, output = command("compare study --plot x.svg --metric '利益 ($)\x03'")
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "x.svg").getroot().itertext()}
    assert status == 0 and "font" not in output
    assert texts >= {"迷路", "$5 to $\\x", "<b>&", "_first", "env_args.名\\x02", "利益 ($)\\x03"}
    assert texts >= {"'a\\x01b'", "'two\\nlines'", "'\\x1b[2J'", "'a\\ufffe'"}


@pytest.mark.parametrize("kind", ["png", "pdf"])
def test_names_that_no_font_has_stay_apart(
    command, tmp_path, only_matplotlibs_fonts, monkeypatch, caplog, kind
):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    for folder, name in (("a", "迷"), ("b", "路"), ("c", "迷")):
        write_runs(tmp_path / folder, [name, "$\\x$\x01の"])
        assert command(f"compare {folder} --plot {folder}.{kind}")[0] == 0
    a, b, c = ((tmp_path / f"{folder}.{kind}").read_bytes() for folder in "abc")
    assert a == c != b
    assert "no font with 名迷, so" in caplog.text  # Another of matplotlib's fonts has の.


def test_a_table_has_a_line_and_a_label_for_each_value(command, tmp_path):
    values = [*TEXTS, "a\\x01b", "'a\\x01b'", 1, "1", True, "true", "", " ", "x", "x "]
    write_runs(tmp_path / "study", values)
    lines = command("compare study")[1].splitlines()[1:-1]
    assert all(line.isprintable() for line in lines)
    assert len({line.split("  ")[0] for line in lines}) == len(lines) == len(values)
    groups = json.loads(command("compare study --json")[1])["groups"]
    assert [group["settings"]["env_args.名\x02"] for group in groups] == values[::-1]


def test_a_folders_name_that_is_no_text_is_listed(command, tmp_path):
    write_run(tmp_path / "study/a\n\udcffb", [1])
    assert command("status study")[1].splitlines()[1].startswith("a\\n\\udcffb  finished")
