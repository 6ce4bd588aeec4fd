from sdtriton.runtime.triton.stream import Stream


class TritonPythonModel(Stream):
    pass
