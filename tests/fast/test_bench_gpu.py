"""The parts of `make bench-gpu` that a rehearsal doesn't reach."""

import json
import os
import time

import pytest
import torch

from benchmarks import random_transformers
from benchmarks.gpu import models
from benchmarks.gpu.budget import Budget, Row
from benchmarks.gpu.figures import SD15, WORKER, Figure, Report
from benchmarks.gpu.timing import BusyMeter
from sdtriton.export.sources.empty_models import empty_model

SEND = """echo a library prints; echo 'figure: {"case": "a", "contender": "b", "seconds": 2}'"""


def run(script, seconds=60, least=0, share=1, is_last=False):
    return list(Budget(seconds).run(Row("row", least, share), ["sh", "-c", script], is_last))


def test_a_row_that_cannot_end_in_time_is_not_started(tmp_path):
    (ending,) = run(f"touch {tmp_path}/started", seconds=10, least=30)
    assert "SKIPPED" in ending.news and not ending.has_failed and not (tmp_path / "started").exists()


def test_a_row_that_overruns_is_stopped_with_its_workers_and_keeps_its_figures():
    # The worker holds the pipe open, so this returns only if it is ended too.
    figure, ending = run(f"{SEND}; sleep 900 & wait", share=1 / 60)
    assert figure == Figure("a", "b", seconds=2) and "STOPPED" in ending.news and not ending.has_failed


def test_the_last_row_gets_all_that_is_left():
    assert "done" in run("sleep 0.1", share=1e-6, is_last=True)[0].news


def test_a_row_that_fails():
    assert run("exit 3")[0].has_failed


@pytest.mark.parametrize(("psnr", "is_wrong"), [(45, False), (29.9, True), (float("nan"), True)])
def test_a_wrong_picture_fails_the_run(psnr, is_wrong):
    report = Report()
    (line,) = report.lines_for(Figure(SD15, WORKER, psnr=psnr))
    assert report.has_wrong_pictures == line.endswith("MISSED") == is_wrong


def test_the_busy_share_leaves_out_the_time_before(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    samples = "0 " * 10 + "90 '[N/A]' 100"
    program.write_text(f"#!/bin/sh\nprintf '%s\\n' {samples}; touch {tmp_path}/sampled; exec sleep 900\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with BusyMeter("GPU-0") as meter:
        while not (tmp_path / "sampled").exists():
            time.sleep(0.01)
    line = Report().lines_for(Figure(SD15, WORKER, seconds=1, busy=meter.share))[-1]
    assert line.endswith("0.950  goal: at least 0.95, met")


@pytest.mark.parametrize(
    ("make", "published"),
    [
        (models.make_sd15, {"unet": 859_520_964, "vae": 83_653_863, "text_encoder": 123_060_480}),
        (models.make_sdxl, {"unet": 2_567_463_684, "text_encoder": 123_060_480, "text_encoder_2": 694_659_840}),
    ],
)
def test_the_architectures_are_the_true_ones(make, published):
    parts = make(torch.device("meta")).components
    assert {name: sum(weight.numel() for weight in parts[name].parameters()) for name in published} == published


@pytest.mark.parametrize(
    ("name", "configs"), [("sd35", "sd35-medium"), ("klein", "flux2-klein-4b"), ("z-image", "z-image-turbo")]
)
def test_the_transformers_are_the_true_ones(name, configs, test_data):
    def shapes(model):
        return {key: weight.shape for key, weight in model.state_dict().items()}

    pipeline = random_transformers.make_pipeline(name, "true", torch.device("meta"))
    for component, model in random_transformers.models_of(pipeline).items():
        config = json.loads((test_data / "transformers" / configs / component / "config.json").read_text())
        assert shapes(model) == shapes(empty_model(type(model), config)), component
