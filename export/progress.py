from ..runtime.manifest import GRAPHS
from .target import Report


def about_graph(graph: str, report: Report) -> Report:
    return lambda news: report(f"[{GRAPHS.index(graph) + 1}/{len(GRAPHS)}] {graph}: {news}")
