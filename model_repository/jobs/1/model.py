from sdtriton.runtime.triton.jobs import Jobs


class TritonPythonModel(Jobs):
    pass
