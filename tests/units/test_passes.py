"""Each rewrite gives what the graph gave before it."""

import shutil
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from sdtriton.export.passes.cfg_prefix import share_cfg_prefix
from sdtriton.export.passes.editing import read_graph, value_types, write_graph
from sdtriton.export.passes.plain_attention import write_with_plain_attention
from sdtriton.export.passes.winograd import has_wide_convolutions, use_winograd
from sdtriton.export.targets.cpu.engines import adapt_to_cpu
from sdtriton.export.tracing.differences import largest_error
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.engines import ONNXRUNTIME, OPENVINO
from sdtriton.pipeline.engines.opening import open_on_cpu, run_arrays
from sdtriton.pipeline.spec.graph_inputs import sample_inputs
from sdtriton.pipeline.spec.manifest import GRAPH_FILE
from sdtriton.pipeline.spec.profiles import Shape


def convolutions(*channels, **attributes):
    """Returns a chain of convolutions from `latents`. Only the first has a bias."""
    random, names = np.random.default_rng(0), ["latents", *(f"x{n}" for n in range(len(channels) - 2)), "output"]
    weights = {f"w{n}": random.standard_normal((b, a, 3, 3)) / a**0.5 for n, (a, b) in enumerate(pairwise(channels))}
    nodes = [
        helper.make_node(
            "Conv", [names[n], name, *["bias"] * (n == 0)], [names[n + 1]], **{"pads": [1] * 4, **attributes}
        )
        for n, name in enumerate(weights)
    ]
    arrays = {**weights, "bias": random.standard_normal(channels[1])}
    graph = helper.make_graph(
        nodes,
        "convolutions",
        [helper.make_tensor_value_info("latents", onnx.TensorProto.FLOAT, ["n", channels[0], "h", "w"])],
        [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["n", channels[-1], None, None])],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


@pytest.fixture(scope="module", params=[(128, 144, 128), (520, 512)], ids=["few weights", "many weights"])
def sessions(request):
    model = convolutions(*request.param)
    plain = onnxruntime.InferenceSession(model.SerializeToString())
    use_winograd(model)
    assert "Conv" not in {node.op_type for node in model.graph.node}
    return plain, onnxruntime.InferenceSession(model.SerializeToString()), request.param[0]


@settings(max_examples=25)
@given(batch_size=st.integers(1, 3), height=st.integers(1, 45), width=st.integers(1, 45))
def test_winograd_at_any_size(sessions, batch_size, height, width):
    plain, rewritten, channels = sessions
    inputs = {"latents": np.random.default_rng(1).standard_normal((batch_size, channels, height, width), np.float32)}
    assert largest_error(rewritten.run(None, inputs)[0], plain.run(None, inputs)[0]) < 3e-5


def test_winograd_with_a_last_chunk_that_is_not_full(sessions):
    plain, rewritten, channels = sessions
    inputs = {"latents": np.random.default_rng(1).standard_normal((1, channels, 4 * 7 - 1, 4 * 37), np.float32)}
    assert largest_error(rewritten.run(None, inputs)[0], plain.run(None, inputs)[0]) < 3e-5


@pytest.mark.parametrize("attributes", [{"strides": [2, 2]}, {"dilations": [2, 2]}, {"pads": [0, 0, 1, 1]}])
def test_winograd_leaves_other_convolutions_alone(attributes):
    assert has_wide_convolutions(convolutions(128, 128))
    assert not has_wide_convolutions(convolutions(128, 128, **attributes))


@pytest.mark.parametrize(("seconds", "winner"), [((1, 1), "onnxruntime"), ((1, 2), OPENVINO)])
def test_the_faster_engine_gets_the_graph_in_its_own_form(demo_repository, tmp_path, monkeypatch, seconds, winner):
    architecture = read_manifest(demo_repository, "sd").architecture
    (tmp_path / GRAPH_FILE).parent.mkdir(parents=True)
    write_graph(convolutions(4, 128, 128, 3), tmp_path / GRAPH_FILE)
    inputs = sample_inputs("vae_decoder", Shape(1, 9, 14, 1), architecture)
    expected = run_arrays(open_on_cpu(ONNXRUNTIME, "vae_decoder", tmp_path), inputs)["output"]
    times = dict(zip(("OpenVinoEngine", "OnnxEngine"), seconds, strict=True))
    monkeypatch.setattr(
        "sdtriton.export.targets.cpu.engines.time_graph", lambda engine, *_: times[type(engine).__name__]
    )

    assert adapt_to_cpu("vae_decoder", tmp_path, "auto", "fp32", architecture, print) == winner
    assert has_wide_convolutions(read_graph(tmp_path / GRAPH_FILE)) == (winner == OPENVINO)
    engine = open_on_cpu(winner, "vae_decoder", tmp_path)
    assert largest_error(run_arrays(engine, inputs)["output"], expected) < 3e-5


@pytest.mark.parametrize("engine", [ONNXRUNTIME, OPENVINO])
def test_the_cfg_prefix_is_shared_only_between_equal_inputs(demo_repository, tmp_path, engine):
    folder = shutil.copytree(demo_repository / "sd_unet", tmp_path / "unet")
    plain, model = open_on_cpu(ONNXRUNTIME, "unet", demo_repository / "sd_unet"), read_graph(folder / GRAPH_FILE)
    share_cfg_prefix(model)
    write_graph(model, folder / GRAPH_FILE)
    assert next(node for node in model.graph.node if node.op_type == "Conv").input[0] == "sample/once"
    shared, architecture = open_on_cpu(engine, "unet", folder), read_manifest(demo_repository, "sd").architecture
    for batch_size in (1, 2, 7):
        inputs = sample_inputs("unet", Shape(batch_size, 9, 6, 1), architecture)
        # Two pairs that are not guidance's: one differs only in its timestep, and one in a single number.
        inputs["timestep"][3:4] += 300
        inputs["sample"][5:6, 0, 0, 0] += 3
        expected = run_arrays(plain, inputs, ["output", "features"])
        for name, output in run_arrays(shared, inputs, list(expected)).items():
            assert largest_error(output, expected[name]) < 1e-5


def test_upcast_attention_keeps_its_products_in_fp16_and_still_does_not_overflow(tmp_path):
    names, half, single = ("query", "key", "value"), onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    nodes = [helper.make_node("Cast", [name], [f"{name}32"], to=single) for name in names]
    upcast = [f"{name}32" for name in names]
    nodes.append(helper.make_node("MultiHeadAttention", upcast, ["output"], domain="com.microsoft", num_heads=2))

    def described(names, kind):
        return [helper.make_tensor_value_info(name, kind, ["n", "tokens", 32]) for name in names]

    graph = helper.make_graph(
        nodes, "attention", described(names, half), described(["output"], single), value_info=described(upcast, single)
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    write_graph(helper.make_model(graph, opset_imports=opsets, ir_version=10), tmp_path / "model.onnx")
    write_with_plain_attention(tmp_path / "model.onnx", tmp_path / "fused.onnx")
    plain, fused = read_graph(tmp_path / "model.onnx"), onnxruntime.InferenceSession(tmp_path / "fused.onnx")
    types = value_types(onnx.shape_inference.infer_shapes(plain))
    assert [types[node.input[0]].elem_type for node in plain.graph.node if node.op_type == "MatMul"] == [half, half]

    # At 300, the scores reach a million.
    for size in (1, 300):
        values = np.random.default_rng(0).standard_normal((3, 1, 9, 32)) * np.reshape([size, size, 1], (3, 1, 1, 1))
        inputs = dict(zip(names, values.astype(np.float16), strict=True))
        # ONNX's own evaluator truly computes in fp16.
        (output,) = ReferenceEvaluator(plain).run(None, inputs)
        assert largest_error(output, fused.run(None, inputs)[0]) < 2e-3
