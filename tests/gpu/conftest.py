"""`make test-gpu`: all that needs a GPU, and a short report.

With `--device cpu` the same tests run on the CPU, which tests the tests. Without the option they are skipped.
"""

import itertools
import platform
from pathlib import Path

import pytest

_lines = []


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "cpu"])
    parser.addoption("--report", type=Path)


@pytest.fixture
def device(request):
    if not (chosen := request.config.getoption("--device", None)):
        pytest.skip("needs CUDA, and `make test-gpu`")
    return chosen


@pytest.fixture
def on_device(device, tmp_path):
    """Settings for a quiet inline run in a new directory."""
    numbers, quiet = itertools.count(), {"progress": False, "tensorboard": False, "eval_every": 0}
    return lambda **own: {
        "dir": tmp_path / f"run{next(numbers)}",
        "inline": True,
        "device": device,
        **quiet,
        **own,
    }


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        figures = ", ".join(f"{name} {value}" for name, value in report.user_properties)
        _lines.append(
            f"| {report.nodeid.partition('::')[2]} | {report.outcome} | {report.duration:.0f} | {figures} |"
        )


def pytest_terminal_summary(config, terminalreporter):
    if not (file := config.getoption("--report", None)) or hasattr(config, "workerinput"):
        return
    import torch

    has_gpu = config.getoption("--device") == "cuda" and torch.cuda.is_available()
    name = torch.cuda.get_device_name() if has_gpu else "No GPU"
    title = f"# {name}, torch {torch.__version__}, {platform.platform()}"
    file.write_text(
        "\n".join([title, "", "| Test | Outcome | Seconds | Figures |", "| --- " * 4 + "|", *_lines, ""])
    )
    terminalreporter.write_line(f"The report is in {file}.")
