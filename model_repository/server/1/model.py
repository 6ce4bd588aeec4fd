from sdtriton.runtime.triton.server import Server


class TritonPythonModel(Server):
    pass
