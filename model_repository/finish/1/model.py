from sdtriton.runtime.triton.finish import Finish


class TritonPythonModel(Finish):
    pass
