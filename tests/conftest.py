import gc
import itertools
import os
import shlex
import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

# Before NumPy and torch load. Their threads would take the cores of pytest's other workers.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import pytest
from hypothesis import settings

import covey
from covey.cli import main
from covey.cluster.hosting.local_ray import caller_has_ray, environment, local_ray
from tests.helpers import QUIET

# Or `auto` would take another path on a machine with a GPU. `make test-gpu` does without this file.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
# As for the `covey` command. Pytest's workers inherit it, and then need not try each env that has a set.
os.environ.setdefault("PYTHONHASHSEED", "0")
# Where covey notes the code that its user has named. Each file of tests begins with none.
_state = tempfile.TemporaryDirectory(prefix="covey-state-")
os.environ["XDG_STATE_HOME"] = _state.name
# Ray's workers are nice by default, and would get no time beside another test.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
# A shell ignores Ctrl-C for a job in the background, and so would the runs that tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


LONGEST_FILES = [
    "test_on_ray.py",
    "test_processes.py",
    "test_on_a_cluster.py",
    "test_async.py",
    "test_resume.py",
    "test_docs.py",
    "test_fit.py",
    "test_checkpoints.py",
    "test_compile.py",
]
"""These start first, so that pytest's workers end at about the same time."""

_shared_ray = ExitStack()


def pytest_collection_modifyitems(items):
    names = [*LONGEST_FILES, *(item.path.name for item in items)]
    # Within a file, the tests that share a Ray follow one another.
    items.sort(key=lambda item: (names.index(item.path.name), item.path, _needs_ray(item)))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk through all of torch, Ray and pandas.


def _needs_ray(item):
    return item is not None and "shared_ray" in item.fixturenames


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    try:
        return (yield)
    finally:
        if not _needs_ray(nextitem):  # No other test may find it running.
            _shared_ray.close()


def pytest_sessionfinish():
    _shared_ray.close()


@pytest.fixture(scope="module", autouse=True)
def _nothing_trusted():
    """Or a test's result would depend on which files the same worker has run before."""
    for folder in Path(_state.name).iterdir():
        shutil.rmtree(folder)


@pytest.fixture
def shared_ray():
    """A Ray that the caller has started. It stays up for as long as the next test needs it too."""
    if not caller_has_ray():
        with environment({"RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"}):
            _shared_ray.enter_context(local_ray(cpus=8))


@pytest.fixture
def fresh(tmp_path):
    """Settings for a quiet inline run in a new directory."""
    numbers = itertools.count()

    def make(**settings):
        return {"dir": tmp_path / f"run{next(numbers)}", "inline": True, "eval_every": 0, **QUIET, **settings}

    return make


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a line of covey's in an empty folder, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        status = main(shlex.split(line))
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def train(fresh):
    return lambda algorithm=None, env=None, **settings: covey.train(algorithm, env, **fresh(**settings))
