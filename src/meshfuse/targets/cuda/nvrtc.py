"""CUDA C++ to a cubin. This needs no device."""

from collections.abc import Sequence

from cuda.bindings import nvrtc

from meshfuse.support import cache

# Without --fmad=false the compiler would contract a product and a sum, and change eager's numbers.
_FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")
_TEGRAS = (87, 101, 110)  # their cubins run on no other GPU


def compile_cubin(source: str, architecture: int) -> bytes:
    """Code that the driver can load on a GPU. `architecture` is its compute capability as a number, such as 90."""
    name = nearest_architecture(architecture, nvrtc.nvrtcGetSupportedArchs()[1])
    flags = [*_FLAGS, f"--gpu-architecture={'sm_90a' if architecture == 90 else name}"]  # which has `wgmma`
    target = f"nvrtc {nvrtc.nvrtcVersion()[1:]} {flags}"
    return cache.fetch_or_build(source, target, lambda: _compile(source, flags, is_ptx=name.startswith("compute")))


def nearest_architecture(architecture: int, known: Sequence[int]) -> str:
    """A cubin runs on later GPUs of its own major version. For any other the driver has to compile PTX."""
    nearest = max(each for each in known if each == architecture or (each < architecture and each not in _TEGRAS))
    return f"sm_{nearest}" if nearest // 10 == architecture // 10 else f"compute_{nearest}"


def _compile(source: str, flags: list[str], is_ptx: bool) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed with {status.name}:\n{log.decode(errors='replace')}")
        size_of = nvrtc.nvrtcGetPTXSize if is_ptx else nvrtc.nvrtcGetCUBINSize
        copy_to = nvrtc.nvrtcGetPTX if is_ptx else nvrtc.nvrtcGetCUBIN
        code = bytearray(size_of(program)[1])
        copy_to(program, code)
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
