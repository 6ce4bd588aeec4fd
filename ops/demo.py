"""`ops demo`: shows the whole product at work, with the small built-in model."""

import io
import tempfile
import time
from pathlib import Path

import click

from ..client import Client
from ..client.files.output_files import check_writable, image_format_of, write_output
from ..deployment.requirements import require_server_extra
from ..export.demo.sheet import generate_examples, lay_out_sheet
from ..export.orchestration import export_model
from ..export.settings import ExportSettings
from ..export.targets import cpu
from .options import print_progress
from .options.output import bad_output_is_usage_error

_DEFAULT_OUTPUT = Path("demo.png")


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The sheet's file. By default demo.png, or a name like it if that exists.",
)
@bad_output_is_usage_error()
def demo(output: Path | None) -> None:
    """Export the built-in model, serve it, and save a sheet of its images."""
    file_format = image_format_of(output or _DEFAULT_OUTPUT)
    check_writable(output or _DEFAULT_OUTPUT)
    require_server_extra()
    from ..runtime.numpy_check import require_numpy_1
    from ..supervisor.triton_server import TritonServer

    require_numpy_1()
    with tempfile.TemporaryDirectory(prefix="sdtriton-demo-") as repository:
        export_model("demo", Path(repository), "sd", ExportSettings(cpu.TARGET, "onnxruntime", "fp32"), print_progress)
        print_progress("Starting Triton")
        with (
            TritonServer(Path(repository), log=print_progress) as server,
            Client(server.url("grpc"), timeout=300) as client,
        ):
            start = time.monotonic()
            examples = generate_examples(client)
            # One of the examples is the mask, which is not generated.
            print_progress(f"Generated {len(examples) - 1} images in {time.monotonic() - start:.1f} s")
    file = io.BytesIO()
    lay_out_sheet(examples).save(file, file_format)
    click.echo(f"Saved {write_output(output, _DEFAULT_OUTPUT, file.getvalue())}")
