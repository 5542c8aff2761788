"""Compiles CUDA from standard input to a cubin on standard output. Arguments are NVRTC's options.

Run as a script. It imports nothing of the package, which would load torch.
"""

import sys

from cuda.bindings import nvrtc


def main() -> int:
    options = [option.encode() for option in sys.argv[1:]]
    _, program = nvrtc.nvrtcCreateProgram(sys.stdin.buffer.read(), b"program.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        sys.stderr.buffer.write(log.rstrip(b"\0") or status.name.encode())
        return 1
    cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    sys.stdout.buffer.write(cubin)
    return 0


if __name__ == "__main__":
    sys.exit(main())
