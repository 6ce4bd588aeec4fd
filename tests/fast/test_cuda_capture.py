"""`CudaDevice.capture`, over mocks of PyTorch's CUDA calls. tests/gpu has the same on a GPU."""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest
import torch

from sdtriton.pipeline.engines.cuda_device import CudaDevice


@pytest.fixture
def cuda(monkeypatch):
    handles, graph_class = itertools.count(1), torch.cuda.CUDAGraph
    state = SimpleNamespace(current=None, graphs=[], empty_cache=Mock())

    @contextmanager
    def on_stream(stream):
        before, state.current = state.current, stream
        try:
            yield
        finally:
            state.current = before

    def make_graph():
        state.graphs.append(create_autospec(graph_class, instance=True))
        return state.graphs[-1]

    fakes = {
        "is_available": lambda: True,
        "set_device": Mock(),
        "set_stream": lambda stream: setattr(state, "current", stream),
        "Stream": lambda device: SimpleNamespace(cuda_stream=next(handles)),
        "stream": on_stream,
        "CUDAGraph": make_graph,
        "empty_cache": state.empty_cache,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    return state


def test_pytorch_and_tensorrt_are_captured_on_a_stream_that_nothing_else_uses(cuda):
    device, seen = CudaDevice("cuda:0"), []
    work_stream = device.stream
    for _ in range(2):
        replay = device.capture(lambda: seen.extend([device.stream, cuda.current.cuda_stream]))
    assert len(set(seen)) == 1 and work_stream not in seen
    assert device.stream == cuda.current.cuda_stream == work_stream
    first, second = cuda.graphs
    assert replay is second.replay
    second.capture_begin.assert_called_once_with(pool=first.pool(), capture_error_mode="thread_local")


@pytest.mark.parametrize(
    ("outcomes", "is_captured"),
    [
        ([torch.OutOfMemoryError("CUDA out of memory"), None], True),
        ([torch.OutOfMemoryError("CUDA out of memory")] * 2, False),
        ([RuntimeError("operation not permitted when stream is capturing")], False),
    ],
)
def test_a_capture_that_fails(cuda, caplog, outcomes, is_captured):
    device, enqueue = CudaDevice("cuda:0"), Mock(side_effect=outcomes)
    work_stream = device.stream
    assert (device.capture(enqueue) is not enqueue) == is_captured == (not caplog.records)
    assert enqueue.call_count == len(outcomes) == cuda.empty_cache.call_count + 1
    assert all(graph.capture_end.called for graph in cuda.graphs) and device.stream == work_stream


def test_a_capture_is_put_off_while_another_pipeline_loads(cuda):
    device, enqueue = CudaDevice("cuda:0"), Mock()
    with device.loading():
        launch = device.capture(enqueue)
        launch()
        assert enqueue.call_count == 1 and not cuda.graphs
    launch()
    launch()
    assert enqueue.call_count == 2 and cuda.graphs[0].replay.call_count == 2
