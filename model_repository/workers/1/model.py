from sdtriton.runtime.triton.device_workers import DeviceWorkers


class TritonPythonModel(DeviceWorkers):
    pass
