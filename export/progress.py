from ..client.reporting import Report
from ..pipeline.spec.manifest import Manifest


def about_graph(graph: str, manifest: Manifest, report: Report) -> Report:
    graphs = manifest.architecture.graphs
    return lambda news: report(f"[{graphs.index(graph) + 1}/{len(graphs)}] {graph}: {news}")
