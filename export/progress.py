"""Formats the progress lines of an export or a build."""

from ..client.reporting import Report
from ..pipeline.spec.manifest import Manifest


def graph_reporter(graph: str, manifest: Manifest, report: Report) -> Report:
    """Returns a `Report` that puts the graph's number and name, such as "[2/5] unet:", before each line."""
    graphs = manifest.architecture.graphs
    return lambda text: report(f"[{graphs.index(graph) + 1}/{len(graphs)}] {graph}: {text}")
