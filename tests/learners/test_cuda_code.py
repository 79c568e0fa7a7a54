"""Each algorithm's update as CUDA code, which `cuda_code.py` generates and compiles without a GPU."""

import importlib.util
import json
import os
import re
import shutil

import pytest

from tests.helpers import ROOT, finish, launch, own_environment

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton: pip install triton"),
    pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler"),
]

ALGORITHMS = ["dqn", "ppo", "sac"]
PLANTED = {"host tensor": "host tensor", "copy to the host": "read-back", "item": "read-back"}
SIGNS = {
    "host tensor": r"\.item\(\)|cpp_fused|_cpu\(|_cpu_pinned\(|'cpu'",
    "read-back": r"\.copy_\(|nonzero|synchronize|_local_scalar_dense|copy out of meta",
}
"""In the generated call, whose only `copy_` is one between devices, or in why a trace failed."""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
    words = ("-m", "tests.learners.cuda_code", folder, *ALGORITHMS, *PLANTED)
    process = launch(*words, cwd=ROOT, env=own_environment() | caches)
    output = finish(process, timeout=550)
    assert process.returncode == 0, output
    return json.loads((folder / "found.json").read_text())


def faults(case):
    said = case["calls"] + case["warnings"]
    lines = {fault: list(filter(re.compile(sign).search, said)) for fault, sign in SIGNS.items()}
    return {fault: shown for fault, shown in lines.items() if shown}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_update_compiles_for_a_gpu_and_stays_there(found, name):
    assert faults(found[name]) == {} and found[name]["warnings"] == []
    assert found[name]["kernels"] and all(map(all, found[name]["kernels"]))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_no_kernel_is_chosen_by_timing(found, name):
    assert {len(configurations) for configurations in found[name]["kernels"]} == {1}


def test_storing_the_outputs_does_not_sort(found):
    assert [line for line in found["sac"]["calls"] if "index_put_(" in line] == []


@pytest.mark.parametrize(("name", "fault"), PLANTED.items())
def test_a_planted_fault_is_found(found, name, fault):
    assert fault in faults(found[name]) and found[name]["warnings"]
