import itertools
import os

import pytest
from hypothesis import settings

import covey
from covey.cluster.hosting.local_ray import local_ray
from tests.helpers import QUIET

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # These come last, so that the one shared Ray starts once and no other test finds it running.
    items.sort(key=lambda item: "shared_ray" in item.fixturenames)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def shared_ray():
    with local_ray(cpus=8):
        yield


@pytest.fixture
def fresh(tmp_path):
    """Settings for a quiet inline run in a new directory."""
    numbers = itertools.count()

    def make(**settings):
        return {"dir": tmp_path / f"run{next(numbers)}", "inline": True, "eval_every": 0, **QUIET, **settings}

    return make


@pytest.fixture
def train(fresh):
    return lambda algorithm=None, env=None, **settings: covey.train(algorithm, env, **fresh(**settings))
