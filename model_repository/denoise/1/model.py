from sdtriton.runtime.triton.denoise import Denoise


class TritonPythonModel(Denoise):
    pass
