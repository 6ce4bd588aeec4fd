from sdtriton.runtime.triton.prepare import Prepare


class TritonPythonModel(Prepare):
    pass
