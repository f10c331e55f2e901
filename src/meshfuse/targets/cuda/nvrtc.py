"""CUDA C++ to a cubin. This needs no device."""

from cuda.bindings import nvrtc

from meshfuse import cache

# Without --fmad=false the compiler would contract a product and a sum, and change eager's numbers.
_FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


def compile_cubin(source: str, architecture: int) -> bytes:
    """`architecture` is the compute capability as a number, such as 90."""
    flags = [*_FLAGS, f"--gpu-architecture=sm_{architecture}"]
    target = f"nvrtc {nvrtc.nvrtcVersion()[1:]} {flags}"
    return cache.fetch_or_build(source, target, lambda: _compile(source, flags))


def _compile(source: str, flags: list[str]) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed with {status.name}:\n{log.decode(errors='replace')}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
