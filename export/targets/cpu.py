from ...runtime.engines import CPU
from ..target import Detection, Target


class Cpu(Target):
    provider = CPU

    def detect(self) -> Detection:
        return Detection(True, "nothing faster was found")


TARGET = Cpu()
