from ..client.reporting import Report
from ..pipeline.spec.manifest import Manifest


def graph_reporter(graph: str, manifest: Manifest, report: Report) -> Report:
    graphs = manifest.architecture.graphs
    return lambda text: report(f"[{graphs.index(graph) + 1}/{len(graphs)}] {graph}: {text}")
