"""What a span does only on a GPU. The meta device takes that path too, with stand-ins for CUDA's graphs."""

import gc
import weakref
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

import covey
from covey.common.garbage import collection_paused
from covey.learners.update.compiling import graphs, span
from tests.helpers import FULL

BETA = torch.tensor(0.5)


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setattr(graphs, "compile_graph", lambda module, *_: module)


@pytest.fixture
def capture(monkeypatch):
    for name in ("CUDAGraph", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda: Mock())
    monkeypatch.setattr(torch.cuda, "graph", Mock(return_value=nullcontext()))
    return torch.cuda.graph


def span_of(function, rows):
    trace = graphs.trace(lambda state, row: function(row), [rows.new_zeros(1)], [rows[0]])
    return span.Span(trace, [rows[0]], [])


def run_on_meta(function=lambda row: [row * 2]):
    rows = torch.zeros(3, 2, device="meta")
    made = span_of(function, rows)
    made.run(3, [rows], [])
    return made


@pytest.mark.parametrize("factor", [lambda: BETA, lambda: torch.rand(())], ids=["closed over", "drawn"])
def test_an_update_with_a_tensor_on_the_host_is_no_cuda_graph(capture, caplog, factor):
    run_on_meta(lambda row: [row * factor()])
    assert not capture.called and "uses a tensor on the CPU" in caplog.text


def test_each_graph_has_its_own_stream_and_old_ones_die_before_a_capture(capture, caplog):
    with collection_paused():
        old = run_on_meta()
        old.cycle, old = old, weakref.ref(old)
        alive = []
        capture.side_effect = lambda *_, **__: alive.append(old()) or nullcontext()
        run_on_meta()
    first, second = (call.kwargs["stream"] for call in capture.call_args_list)
    assert first is not second and alive == [None] and not caplog.text


def test_a_collection_frees_the_spans_of_earlier_settings(fresh, monkeypatch):
    spans, run_span = weakref.WeakSet(), span.Span.run
    monkeypatch.setattr(span.Span, "run", lambda own, *given: spans.add(own) or run_span(own, *given))
    with covey.start(**fresh(**FULL["ppo"], steps=10**6, compile=True)) as run:
        for number, _ in enumerate(run):
            if number == 4:
                gc.collect()
                assert len(spans) == 1
                break
            if number < 2:
                run.change_settings(clip=0.1 + number / 20)


def test_a_gpu_stores_the_outputs_that_a_cpu_does(monkeypatch):
    def outputs(row):
        return [row.sum(), row.log(), row > 0, row.argmax(), row.outer(row).double()]

    monkeypatch.setattr(span, "MAX_UPDATES", 3)  # Seven updates then go in pieces.
    monkeypatch.setattr(span, "_put_row", span._select_row)
    rows = torch.randn(7, 2, generator=torch.Generator().manual_seed(0))
    expected = [torch.stack(column) for column in zip(*map(outputs, rows), strict=True)]
    found = span_of(outputs, rows).run(7, [rows], [])
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
