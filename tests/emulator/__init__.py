"""A back end that runs the GPU's code paths on CPU tensors, so that CI tests them without a GPU."""

import hashlib
from pathlib import Path

from mixwell_kernels.runtime import cxx
from mixwell_kernels.runtime.cpu import CpuBackend

HEADER = Path(__file__).with_name("cuda.h")


class EmulatedGpu(CpuBackend):
    gpu = True
    shared_limit = 99 * 1024  # the least of any supported card

    def __init__(self):
        super().__init__()
        self.name = "emulated GPU"
        self.processors = 2

    def compile(self, program):
        digest = hashlib.sha256(HEADER.read_bytes()).hexdigest()
        flags = [*cxx.FLAGS, "-O1", "-fcf-protection=none", "-include", str(HEADER), f"-DEMULATOR_{digest}"]
        return cxx.compile_library(program, flags)
