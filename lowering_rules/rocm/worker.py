"""The compiler process: a script that turns MLIR into code for an AMD GPU, with `flydsl`.

LLVM reports many errors by aborting, and it cannot share a process safely with the LLVM inside
jaxlib. So this runs apart and imports neither JAX nor this package. Requests and replies are
pickled on standard input and output.
"""

import os
import pickle
import signal
import sys
from importlib import import_module


def _lowering(chip: str) -> str:
    # `arith-expand` is left out on purpose: it rounds fp4 and decodes E8M0 wrongly. Without it, a
    # conversion that the chip lacks is an error.
    return (
        f"gpu.module(convert-arith-to-amdgpu{{chipset={chip}}},canonicalize,cse,convert-scf-to-cf,"
        f"convert-vector-to-llvm,convert-gpu-to-rocdl{{chipset={chip}}},reconcile-unrealized-casts)"
    )


def translate(source: str, output: str, chip: str, wave: int, features: str, toolkit: str) -> bytes:
    """`output` is "llvm" for LLVM IR, "isa" for assembly or "bin" for a linked code object."""
    ir, passmanager, gpu, llvm = (
        import_module(f"flydsl._mlir.{name}")
        for name in ("ir", "passmanager", "dialects.gpu", "dialects.llvm")
    )
    passes = _lowering(chip.partition("-")[0])  # Only LLVM knows steppings, not MLIR.
    if output != "llvm":
        options = f"chip={chip} O=3 wave64={str(wave == 64).lower()}"
        passes += f",rocdl-attach-target{{{options} {f'features={features}' if features else ''}}}"
        passes += f',gpu-module-to-binary{{format={output} toolkit="{toolkit}"}}'
    # By default sums start in VGPRs, and once those run out, the loop is full of moves.
    options_of_llvm = import_module("flydsl._mlir._mlir_libs._mlirDialectsFly")
    options_of_llvm.set_llvm_option_bool("amdgpu-mfma-vgpr-form", False)
    with ir.Context() as context:
        context.enable_multithreading(False)
        module = ir.Module.parse(source)
        passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
        result = module.body.operations[0]
        if output == "llvm":
            return llvm.translate_module_to_llvmir(result.operation).encode()
        return bytes(gpu.ObjectAttr(result.attributes["objects"][0]).object)


def serve() -> None:
    # Whatever the compiler or the linker prints must not mix with the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply: bytes | str
        # If the user's process is killed, nothing else would stop a compiler that hangs.
        signal.setitimer(signal.ITIMER_REAL, request.pop("seconds"))
        try:
            reply = translate(**request)
        except Exception as error:
            reply = str(error).partition("see current operation")[0] or type(error).__name__
        signal.setitimer(signal.ITIMER_REAL, 0)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
