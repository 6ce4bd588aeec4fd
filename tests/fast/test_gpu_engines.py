"""The GPU engines' own logic, on the CPU. TensorRT is a mock that holds it to the rules in TensorRT's docs."""

import ctypes
import math
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import tensorrt_rtx_bindings as real
import torch

from sdtriton.client import ServerError
from sdtriton.pipeline.engines.device import Device
from sdtriton.pipeline.engines.staged_engine import CUDA_GRAPHS_KEPT, StagedEngine
from sdtriton.pipeline.engines.tensorrt_engine import TensorRtBinder
from sdtriton.pipeline.spec.graph_inputs import dtype_of, input_shapes, sample_inputs
from sdtriton.pipeline.spec.profiles import Profile, Shape
from sdtriton.runtime.triton.host_memory import to_host
from support.pictures import TOLERANCE, difference, make_mask, make_photo

PROFILES = [
    Profile(Shape(1, 1, 1, 1), Shape(2, 4, 4, 1), Shape(8, 6, 6, 1)),
    Profile(Shape(1, 1, 7, 1), Shape(2, 4, 8, 1), Shape(2, 6, 16, 1)),
]


class Gpu(Device):
    """A captured call does no work until it is replayed."""

    def __init__(self):
        super().__init__()
        self.events, self.recording = [], None

    def capture(self, enqueue):
        self.recording = []
        enqueue()
        (replay,), self.recording = self.recording, None
        return replay


def tensor_at(address, shape, dtype):
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def open_plan(demo, graph, device, tmp_path, scratch_size=64, loads=True):
    """Its contexts know tensors only by address, and compute with the PyTorch model."""
    architecture = demo.manifest.architecture

    def make_context(strategy):
        state = SimpleNamespace(shapes={}, at={}, has_run=False, changes=0)

        def set_shape(name, shape):
            state.shapes[name], state.has_run, state.changes = shape, False, state.changes + 1
            return True

        def work(how, changes):
            assert changes == state.changes, "a change of shapes spoils a CUDA graph"
            device.events.append(f"{how} {context.set_optimization_profile_async.call_args.args[0]}")
            inputs = {
                name: tensor_at(state.at[name], shape, getattr(torch, dtype_of(name, architecture)))
                for name, shape in state.shapes.items()
            }
            for name, output in demo.engines[graph].run(inputs, list(state.at.keys() - inputs.keys())).items():
                tensor_at(state.at[name], output.shape, torch.float32).copy_(output)
            state.has_run = True

        def set_address(name, address):
            state.at[name] = address
            return True

        def execute(stream):
            device.scratches.add(context.set_device_memory.call_args.args[0])
            if device.recording is None:
                work("enqueue", state.changes)
            else:
                assert state.has_run, "the first call at a shape can't be captured"
                device.recording.append(lambda changes=state.changes: work("replay", changes))
            return True

        assert strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
        context = Mock(real.IExecutionContext)
        context.set_input_shape.side_effect = set_shape
        context.set_tensor_address.side_effect = set_address
        context.execute_async_v3.side_effect = execute
        return context

    plan = Mock(real.ICudaEngine, num_optimization_profiles=len(PROFILES))
    plan.get_device_memory_size_for_profile_v2.return_value = scratch_size
    plan.get_tensor_profile_shape.side_effect = lambda name, profile: [
        input_shapes(graph, shape, architecture)[name] for shape in PROFILES[profile].shapes
    ]
    plan.create_execution_context.side_effect = make_context
    runtime = Mock(real.Runtime)
    runtime.deserialize_cuda_engine.return_value = plan if loads else None
    (tmp_path / "model.plan").touch()
    device.scratches = getattr(device, "scratches", set())
    captures = graph in architecture.denoisers
    trt = SimpleNamespace(**{**vars(real), "Runtime": lambda logger: runtime})
    binder = TensorRtBinder(trt, tmp_path / "model.plan", device, captures)
    return StagedEngine(graph, binder, architecture, PROFILES, device, captures)


def run_at(demo, engine, *shapes):
    """Each result is looked at only after the last call, since it must be the caller's to keep."""
    calls = [
        sample_inputs("unet", Shape(*shape, 1), demo.manifest.architecture, seed) for seed, shape in enumerate(shapes)
    ]
    calls = [{name: torch.from_numpy(array) for name, array in inputs.items()} for inputs in calls]
    for inputs, result in zip(calls, [engine.run(inputs) for inputs in calls], strict=True):
        torch.testing.assert_close(result["output"], demo.engines["unet"].run(inputs)["output"])


def test_a_whole_picture_through_plans_that_share_one_scratch_buffer(demo, tmp_path):
    device = Gpu()
    device.scratch(500)
    sizes = {graph: 100 * (number + 1) for number, graph in enumerate(demo.engines)}
    engines = {graph: open_plan(demo, graph, device, tmp_path, size) for graph, size in sizes.items()}
    request = {"init_image": make_photo(64, 40), "mask_image": make_mask(64, 40), "seed": 1, "steps": 6}
    request |= {"cache_interval": 2, "scheduler": "dpmpp_2m"}
    assert difference(replace(demo, engines=engines).draw(**request), demo.draw(**request)) <= TOLERANCE
    assert device.scratches == {device.scratch(0).data_ptr()} and device.events.count("replay 1") == 4


def test_a_change_of_batch_or_size_keeps_the_cuda_graphs(demo, tmp_path):
    device = Gpu()
    one, two, wide = (2, 4, 4), (4, 4, 4), (2, 4, 9)
    run_at(demo, open_plan(demo, "unet", device, tmp_path), one, one, two, wide, one, two, wide)
    assert ", ".join(device.events) == "enqueue 0, replay 0, enqueue 0, enqueue 1, replay 0, replay 0, replay 1"


def test_the_cuda_graph_that_was_used_longest_ago_is_dropped(demo, tmp_path):
    device = Gpu()
    first, second, *others = [(1, 1, width) for width in range(1, CUDA_GRAPHS_KEPT + 2)]
    run_at(demo, open_plan(demo, "unet", device, tmp_path), first, second, first, *others, first, second)
    assert device.events[-2:] == ["replay 0", "enqueue 0"]


def test_a_shape_that_no_profile_takes(demo, tmp_path):
    with pytest.raises(ServerError, match="no profile of the unet takes"):
        run_at(demo, open_plan(demo, "unet", Gpu(), tmp_path), (4, 4, 9))


def test_a_plan_that_does_not_load(demo, tmp_path):
    with pytest.raises(ServerError, match="run `ops build`"):
        open_plan(demo, "unet", Gpu(), tmp_path, loads=False)


def test_the_pytorch_engine_works_through_fixed_buffers(demo):
    engine = StagedEngine("unet", demo.engines["unet"], demo.manifest.architecture, PROFILES, Device(), captures=True)
    run_at(demo, engine, (2, 4, 4), (2, 4, 4), (3, 5, 6), (2, 4, 4))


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
