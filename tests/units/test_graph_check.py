"""Tracing a graph, and checking it against PyTorch."""

import gc

import numpy as np
import pytest
from torch.multiprocessing.reductions import StorageWeakRef

from sdtriton.export.errors import ExportError
from sdtriton.export.sources import open_source
from sdtriton.export.tracing.graphs import load_graph
from sdtriton.export.tracing.onnx_files import check_graph, compute_references, write_onnx
from sdtriton.model_repository.manifest_file import read_manifest
from sdtriton.pipeline.engines.opening import open_on_cpu


def test_a_graph_that_differs_from_pytorch_fails_the_export(demo_repository):
    source = open_source("demo")
    unet = load_graph("unet", source, read_manifest(demo_repository, "sd").architecture)
    engine = open_on_cpu("onnxruntime", "unet", demo_repository / "sd_unet")
    references = compute_references(unet)
    shapes = np.array([reference.outputs["output"].shape for reference in references])
    assert all(len(set(shapes[:, axis])) > 1 for axis in (0, 2, 3))
    assert check_graph("unet", engine, references) < 1e-4

    unet.model.conv_out.weight *= 1.01
    with pytest.raises(ExportError, match="unet differs from PyTorch"):
        check_graph("unet", engine, compute_references(unet))


def test_no_weights_stay_in_memory_once_a_graph_is_written(demo, tmp_path):
    module = load_graph("text_encoder", open_source("demo"), demo.manifest.architecture).half()
    weights = {
        name: StorageWeakRef(each.untyped_storage()) for name, each in module.named_parameters() if each.ndim > 1
    }
    write_onnx(module, tmp_path / "graph/model.onnx")
    del module
    gc.collect()
    assert weights and [name for name, storage in weights.items() if not storage.expired()] == []
