"""The Triton configs and ONNX files of a GPU's pipeline."""

import shutil
from dataclasses import replace

import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import TYPE_FP32, TYPE_INT64, ModelConfig, ModelInstanceGroup

from sdtriton.export.output.triton_models import write_models
from sdtriton.export.targets import cuda
from sdtriton.export.targets.cuda.builder import input_ranges
from sdtriton.model_repository.manifest_file import read_manifest

COMMON_GRAPHS = ("text_encoder", "unet", "unet_cached", "vae_encoder", "vae_decoder")
TYPES = {onnx.TensorProto.FLOAT: TYPE_FP32, onnx.TensorProto.INT64: TYPE_INT64}


def read_config(path):
    return text_format.Parse(path.read_text(), ModelConfig())


def read_graph(path):
    return onnx.load(path, load_external_data=False)


@pytest.fixture
def onnxruntime_repository(cuda_repository, tmp_path):
    manifest = read_manifest(cuda_repository, "sd")
    graphs = {graph: replace(record, engine="onnxruntime") for graph, record in manifest.graphs.items()}
    manifest = replace(manifest, engine="onnxruntime", graphs=graphs)
    write_models(tmp_path, manifest, cuda.TARGET)
    for graph in COMMON_GRAPHS:
        shutil.copytree(cuda_repository / f"sd_{graph}/1/model.onnx", tmp_path / f"sd_{graph}/1/model.onnx")
    return tmp_path


@pytest.mark.parametrize(
    ("fixture", "count"), [("demo_repository", 16), ("cuda_repository", 16), ("onnxruntime_repository", 16)]
)
def test_each_config_parses_and_matches_its_graph(request, fixture, count):
    repository = request.getfixturevalue(fixture)
    paths = list(repository.glob("[!.]*/**/*.pbtxt"))
    assert len(paths) == count
    for path in paths:
        config, model = read_config(path), path.relative_to(repository).parts[0]
        assert config.name == model and config.max_batch_size >= 1
        files = [file for file in (repository / model).glob("1/model.onnx/*") if file.suffix != ".data"]
        assert bool(files) == (model.removeprefix("sd_") in COMMON_GRAPHS)
        for graph in (read_graph(file).graph for file in files):
            for declared, real in zip((*config.input, *config.output), (*graph.input, *graph.output), strict=True):
                tensor = real.type.tensor_type
                dims = [dim.dim_value or -1 for dim in tensor.shape.dim]
                assert (declared.name, declared.data_type, [-1, *declared.dims]) == (
                    real.name,
                    TYPES[tensor.elem_type],
                    dims,
                ), path


@pytest.mark.parametrize("graph", COMMON_GRAPHS)
def test_tensorrt_loads_and_warms_every_profile_on_every_gpu(cuda_repository, graph):
    ranges = input_ranges(graph, read_manifest(cuda_repository, "sd"))
    stock, embedded = (read_config(cuda_repository / f"sd_{graph}/{f}.pbtxt") for f in ("config", "configs/embedded"))
    assert (stock.backend, embedded.backend) == ("tensorrt", "python")
    assert list(stock.instance_group[0].profile) == [str(index) for index in range(len(ranges))]
    # Triton refuses these on any other backend.
    assert not embedded.instance_group[0].profile
    for config in (stock, embedded):
        [group] = config.instance_group
        assert (group.kind, group.count, list(group.gpus)) == (ModelInstanceGroup.KIND_GPU, 1, [])
        for warm_up, profile in zip(config.model_warmup, ranges, strict=True):
            warmed = {name: (warm_up.batch_size, *sample.dims) for name, sample in warm_up.inputs.items()}
            assert warmed == {name: usual for name, (_, usual, _) in profile.items()}


def test_onnxruntime_runs_on_the_gpu_without_a_search_at_each_size(onnxruntime_repository):
    stock = read_config(onnxruntime_repository / "sd_unet/config.pbtxt")
    assert (stock.backend, stock.instance_group[0].kind) == ("onnxruntime", ModelInstanceGroup.KIND_GPU)
    assert stock.parameters["cudnn_conv_algo_search"].string_value == "1"


@pytest.mark.parametrize("graph", COMMON_GRAPHS)
def test_the_graphs_are_fp16_in_standard_operators(cuda_repository, graph):
    path = cuda_repository / f"sd_{graph}/1/model.onnx/model.onnx"
    onnx.checker.check_model(path, full_check=True)
    model = read_graph(path)
    assert {node.domain for node in model.graph.node} == {""}
    weights = [tensor for tensor in model.graph.initializer if tensor.name.endswith("weight")]
    assert weights and {tensor.data_type for tensor in weights} == {onnx.TensorProto.FLOAT16}
