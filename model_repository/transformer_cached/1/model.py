from sdtriton.runtime.triton.graph import Graph


class TritonPythonModel(Graph):
    pass
