"""Every code block of the manual is run, or is listed here with the reason why not."""

import re
import runpy
import shlex
import subprocess

import pytest

import covey
from covey.cli import COMMANDS
from covey.cluster.hosting.local_ray import environment
from covey.common import references
from tests.covey import manual
from tests.helpers import QUIET, ROOT

PAGES = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md")),
]
RELEASE = "af51004"
SLOW = {
    "docs/agents.md",
    "docs/director.md",
    "docs/experiments.md",
    "docs/goals.md",
    "docs/recipes.md",
    "docs/sac.md",
}

# By a pattern of the command. Covey's flags are still parsed, and a script or make target has to exist.
COMMANDS_NOT_RUN = {
    r"^make ": "it installs packages, or runs these very tests",
    r"^pip ": "it installs packages",
    r"^python benchmarks/": "it takes minutes or hours",
    r"^python examples/curriculum": "it takes a minute; tests/cluster/test_steering.py runs that curriculum",
    r"^python examples/kalah": "it waits for a player; tests/agents/test_runs.py is one",
    r"^tensorboard ": "it serves until it is stopped",
    r"^(docker|kubectl|ray) ": "it needs Docker or a cluster",
    r"^covey .*--address": "it needs a cluster",
    r"^covey .*://": "it needs an object store",
    r"^covey .*minari:": "it needs a dataset; tests/covey/offline/test_minari.py makes one, and runs these",
    r"^covey .*runs/minigrid": "it takes minutes; tests/actors/test_other_libraries.py trains on MiniGrid",
    r"^covey .*--track": "it needs a tracker; tests/cluster/test_trackers.py runs both",
    r"^covey .*--device cuda": "it needs a GPU",
    r"^covey .*--schedule async": "it cannot run inline; tests/cluster/test_async.py runs that schedule",
}

# By page, and the block's first words.
BLOCKS_NOT_RUN = {
    ("docs/architecture.md", "driver (your command)"): "a diagram",
    ("docs/architecture.md", "actors    | act 0"): "a diagram",
    ("docs/architecture.md", "actor     weights"): "a diagram",
    ("docs/architecture.md", "policy    observation group"): "a diagram",
    ("docs/format.md", "config.toml"): "a list of files",
    ("docs/export.md", "from ray.rllib"): "it needs the rllib extra, and test_export.py runs it",
}


def blocks(page, language):
    return [block.text for block in manual.blocks_of(page) if block.language == language]


def follow(page):
    names = {}
    for block in manual.blocks_of(page):
        if any(page == listed and block.text.lstrip().startswith(start) for listed, start in BLOCKS_NOT_RUN):
            continue
        if block.language != "sh":
            manual.run_snippet(block, names)
            continue
        for variables, words in manual.commands_of(block):
            is_listed = any(re.search(pattern, shlex.join(words)) for pattern in COMMANDS_NOT_RUN)
            with environment(variables):
                (manual.check_command if is_listed else manual.run_command)(words)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """An empty folder, but for the files that the manual names."""
    for folder in ("examples", "benchmarks"):
        (tmp_path / folder).symlink_to(manual.ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    manual.keep_small(monkeypatch)
    return tmp_path


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=pytest.mark.slow if page in SLOW else ()) for page in PAGES]
)
def test_a_page_can_be_followed(checkout, page):
    code = "".join(block.text for block in manual.blocks_of(page))
    if re.search(r"runs/a\b|://", code) and not re.search(r"dir[ =]\"?runs/a\b", code):
        covey.train("ppo", "CartPole-v1", dir="runs/a", **QUIET)  # The run that pages take for granted.
    follow(page)


@pytest.fixture
def released(tmp_path_factory, monkeypatch):
    """The release's manual and examples take the place of this tree's."""
    paths = ["README.md", "docs", "examples", "benchmarks", "Makefile"]
    archive = subprocess.run(["git", "archive", RELEASE, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    root = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x"], cwd=root, input=archive.stdout, check=True)
    monkeypatch.setattr(manual, "ROOT", root)
    return root


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page not in ("CHANGELOG.md", "CONTRIBUTING.md")])
def test_a_released_page_can_still_be_followed(released, checkout, page):
    if not (released / page).exists():
        pytest.skip("the page is newer than the release")
    test_a_page_can_be_followed(checkout, page)


@pytest.mark.slow
def test_the_released_examples_still_load(released, monkeypatch):
    """The pages run most of them as well."""
    monkeypatch.syspath_prepend(released / "examples")
    for example in sorted(released.glob("examples/*.py")):
        assert references.load_module(str(example)).__doc__


@pytest.mark.parametrize(
    "block",
    [
        "```\ncovey status runs/a\n```",
        "```bash\ncovey status runs/a\n```",
        "- In a list:\n  ```sh\n  ls\n  ```",
        "```sh\ncovey train ppo CartPole-v1 --steps many\n```",
        "```sh\ncovey status runs/none\n```",
        "```sh\ncovey eval s3://bucket/a --episods 3\n```",
        "```sh\ncovey submit --address http://head:8265 -- train ppo CartPole-v1 --gamma 2\n```",
        "```sh\nray job submit -- covey train ppo CartPole-v1 --n-step 3\n```",
        "```sh\nmake nothing\n```",
        "```sh\npython benchmarks/nothing.py\n```",
        "```python\nimport covey\ncovey.nothing\n```",
        "```python\nprint('s3://bucket/a')\n```",
        "```toml\ngama = 0.9\n```",
    ],
)
def test_a_block_that_is_wrong_or_neither_run_nor_listed_fails(checkout, block):
    (checkout / "page.md").write_text(block)
    faults = (AssertionError, AttributeError, FileNotFoundError, covey.ConfigError, pytest.fail.Exception)
    with pytest.raises(faults):
        follow(checkout / "page.md")


def test_each_listed_block_is_still_there_and_is_the_only_one():
    for page, start in BLOCKS_NOT_RUN:
        assert sum(block.text.lstrip().startswith(start) for block in manual.blocks_of(page)) == 1, start


@pytest.mark.slow
def test_the_readmes_snippet_runs_as_written_on_ray(shared_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for snippet in blocks("README.md", "python"):
        exec(snippet, names)


def test_the_settings_page_is_current():
    page = runpy.run_path(ROOT / "docs/make_settings.py")["page"]()
    assert (ROOT / "docs/settings.md").read_text() == page + "\n", "run `make docs`"


def test_flags_in_the_text_exist(capsys):
    for words in [*COMMANDS, "train dqn", "train ppo", "train sac", "fit dqn", "fit ppo", "fit sac", ""]:
        manual.run_command(["covey", *words.split(), "--help"])
    scripts = "".join(script.read_text() for script in ROOT.glob("benchmarks/*.py"))
    known = set(re.findall(r"--[\w-]+", capsys.readouterr().out + scripts))
    for page in PAGES:
        spans = re.findall(r"`([^`]+)`", manual.prose_of(page))
        ours = " ".join(span for span in spans if span.startswith(("--", "covey ")))
        assert set(re.findall(r"--\w[\w-]*", ours)) - known == set(), page


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", manual.prose_of(page)):
            file = (ROOT / page).parent / target if target else ROOT / page
            assert file.exists(), f"{page}: {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", manual.prose_of(file).lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page}: {target}#{anchor}"
