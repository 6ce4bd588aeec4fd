"""The engine's own logic, over mocks that hold it to the rules in TensorRT's docs. Only tests/gpu runs the real one."""

from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import numpy as np
import pytest
import tensorrt_rtx_bindings as real
import torch

from sdtriton.client import ServerError
from sdtriton.pipeline.engines.cuda_device import CudaDevice
from sdtriton.pipeline.engines.tensorrt_engine import TensorRtEngine
from sdtriton.runtime.triton.host_memory import to_host

PROFILES = [[(1, 1), (2, 4), (4, 4)], [(1, 5), (1, 8), (1, 32)]]


class Machine:
    """A GPU, and a plan that doubles its input."""

    def __init__(self, can_capture=True):
        self.memory, self.events, self.recording, self.can_capture = [], [], None, can_capture
        self.device = create_autospec(CudaDevice, instance=True, stream=7)
        self.device.allocate.side_effect = self.allocate
        self.device.upload.side_effect = lambda array, at: np.copyto(self.memory[at][: array.size], array.ravel())
        self.device.download.side_effect = lambda at, array: np.copyto(array.ravel(), self.memory[at][: array.size])
        self.device.capture.side_effect = self.capture
        plan = Mock(real.ICudaEngine, num_io_tensors=2, num_optimization_profiles=2, device_memory_size_v2=64)
        plan.get_tensor_name.side_effect = ["x", "output"].__getitem__
        plan.get_tensor_mode.side_effect = {"x": real.TensorIOMode.INPUT, "output": real.TensorIOMode.OUTPUT}.get
        plan.get_tensor_dtype.return_value = real.float32
        plan.get_tensor_profile_shape.side_effect = lambda name, profile: PROFILES[profile]
        plan.create_execution_context.side_effect = self.make_context
        self.runtime = Mock(real.Runtime)
        self.runtime.deserialize_cuda_engine.return_value = plan

    def open(self, tmp_path, use_cuda_graphs=True):
        (tmp_path / "model.plan").touch()
        trt = SimpleNamespace(**{**vars(real), "Runtime": lambda logger: self.runtime})
        return TensorRtEngine(trt, self.device, tmp_path / "model.plan", use_cuda_graphs)

    def allocate(self, size):
        self.memory.append(np.zeros(size // 4, np.float32))
        return len(self.memory) - 1

    def capture(self, enqueue):
        if not self.can_capture:
            self.events.append("refused")
            return None
        self.recording = "launch"
        enqueue()
        launch, self.recording = self.recording, None
        return launch

    def make_context(self, strategy):
        state = SimpleNamespace(shape=None, has_run=False, changes=0, at={})

        def set_shape(name, shape):
            state.shape, state.has_run, state.changes = shape, False, state.changes + 1
            return True

        def work(how, changes):
            assert changes == state.changes, "a change of shapes spoils a CUDA graph"
            self.events.append(f"{how} {context.set_optimization_profile_async.call_args.args[0]}")
            self.memory[state.at["output"]][:] = 2 * self.memory[state.at["x"]]
            state.has_run = True

        def execute(stream):
            if self.recording:
                assert state.has_run, "the first call at a shape can't be captured"
                self.recording = lambda changes=state.changes: work("launch", changes)
            else:
                work("enqueue", state.changes)
            return True

        context = Mock(real.IExecutionContext)
        context.set_input_shape.side_effect = set_shape
        context.get_tensor_shape.side_effect = lambda name: state.shape
        context.set_tensor_address.side_effect = state.at.__setitem__
        context.execute_async_v3.side_effect = execute
        return context


def run_at(engine, *shapes):
    for seed, shape in enumerate(shapes):
        x = np.random.default_rng(seed).random(shape, np.float32)
        assert np.array_equal(engine.run({"x": x})["output"], 2 * x)


def test_each_shape_runs_in_its_own_profile_with_no_new_memory(tmp_path):
    machine = Machine()
    engine = machine.open(tmp_path, use_cuda_graphs=False)
    run_at(engine, (4, 4), (4, 4), (1, 32), (1, 1))
    assert machine.events == ["enqueue 0", "enqueue 0", "enqueue 1", "enqueue 0"]
    assert len(machine.memory) == 3
    with pytest.raises(ServerError, match="No TensorRT profile"):
        run_at(engine, (2, 8))


def test_a_cuda_graph_is_used_while_its_shape_holds(tmp_path):
    machine = Machine()
    run_at(machine.open(tmp_path), (2, 4), (2, 4), (1, 8), (2, 4), (3, 4), (2, 4), (2, 4))
    assert ", ".join(machine.events) == "enqueue 0, launch 0, enqueue 1, launch 0, enqueue 0, enqueue 0, launch 0"


def test_a_graph_that_cannot_be_captured_runs_without(tmp_path):
    machine = Machine(can_capture=False)
    run_at(machine.open(tmp_path), (2, 4), (2, 4), (2, 4))
    assert machine.events == ["enqueue 0", "refused", "enqueue 0", "enqueue 0"]


def test_a_plan_that_does_not_load(tmp_path):
    machine = Machine()
    machine.runtime.deserialize_cuda_engine.return_value = None
    with pytest.raises(ServerError, match="run `ops build`"):
        machine.open(tmp_path)


def test_a_tensor_that_arrives_on_the_gpu():
    class OnTheGpu:
        """Like Triton's tensor there, it can be read only through the first version of DLPack."""

        values = torch.arange(3.0)

        def is_cpu(self):
            return False

        def __dlpack__(self, stream=None):
            return self.values.__dlpack__()

        def __dlpack_device__(self):
            return self.values.__dlpack_device__()

    assert to_host(OnTheGpu()).tolist() == [0, 1, 2]
