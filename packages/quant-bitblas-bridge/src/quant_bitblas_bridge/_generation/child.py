"""The only code that imports BitBLAS. It is run as a script, in a process of its own, and needs no GPU.

Importing BitBLAS rewrites the module path and claims the names `tvm` and `tilelang`, and a failure in its compiler can
kill the process. Each line on standard input asks for a kernel in JSON, and is answered by a line on standard output.
"""

import ctypes
import importlib
import importlib.util
import itertools
import json
import os
import sys
import types
from importlib import metadata
from pathlib import Path
from typing import Any

LIBRARIES = {"nvidia-cuda-runtime-cu12": "libcudart.so.12", "nvidia-cuda-nvrtc-cu12": "libnvrtc.so.12"}
# For sm_90, TileLang runs passes that BitBLAS's templates do not fit. Code for sm_80 compiles for every later GPU.
TARGET = "cuda -arch=sm_80"


def import_bitblas(driver: str) -> Any:
    """`driver` is a library that stands in for NVIDIA's, which TVM links but does not call here."""
    ctypes.CDLL(driver, ctypes.RTLD_GLOBAL)
    for package, library in LIBRARIES.items():  # they are not on the loader's path
        ctypes.CDLL(str(next(file.locate() for file in metadata.files(package) or () if file.name == library)))
    spec = importlib.util.find_spec("bitblas")
    assert spec
    assert spec.origin
    bundled = Path(spec.origin).parent / "3rdparty"
    os.environ["TVM_IMPORT_PYTHON_PATH"] = str(bundled / "tvm" / "python")
    sys.path[:0] = [os.environ["TVM_IMPORT_PYTHON_PATH"]]
    tvm = importlib.import_module("tvm")
    # BitBLAS asks about GPU 0 while it is imported. The answers do not reach the kernels.
    tvm.runtime.cuda = lambda index=0: types.SimpleNamespace(
        exist=True, max_shared_memory_per_block=49152, multi_processor_count=108, warp_size=32, compute_version="8.0"
    )
    return importlib.import_module("bitblas")


def scheduler(template: str, problem: dict[str, Any], decoder: str | None) -> Any:
    package = "bitblas.ops.general_matmul.tilelang.dequantize"
    base: Any = getattr(
        importlib.import_module(f"{package}.matmul_dequantize"),
        {"gemv": "GemvDequantizeSIMTScheduler", "mma": "MatmulDequantizeMMAScheduler"}[template],
    )

    class WithDecoder(base):  # type: ignore[misc]
        def dequantize(self, *arguments: Any) -> Any:
            """The last two arguments say whether to call a function for it, and which."""
            return super().dequantize(*arguments[:-2], True, decoder)

    return (WithDecoder if decoder else base)(M=None, trans_B=True, **problem)


def mend_products(tvm: Any, function: Any) -> Any:
    """The vector template rounds each product to 16 bits before its float32 sum, where it can overflow.

    Its loop over K is also unrolled, so that all of a thread's loads are in flight at once.
    """
    tir = tvm.tir

    def mended(node: Any) -> Any:
        if isinstance(node, tir.For):
            is_short = node.loop_var.name == "ko" and int(node.extent) <= 32
            return tir.For(node.loop_var, node.min, node.extent, tir.ForKind.UNROLLED, node.body) if is_short else None
        if node.dtype == "float32" and isinstance(node.value, tir.Mul):
            return node.value.a.astype("float32") * node.value.b.astype("float32")
        return None

    return function.with_body(tir.stmt_functor.ir_transform(function.body, None, mended, ["tir.Cast", "tir.For"]))


def mend_barriers(tvm: Any, function: Any) -> Any:
    """The tiled template starts refilling a stage while other warps still read it, which gives wrong sums at random.

    It also has two needless barriers in each round of its decoding loop, which make every load of a scale wait for
    the one before. A round reads codes and writes weights, in separate buffers, so a barrier on either side will do.
    """
    tir = tvm.tir
    barrier = tir.Evaluate(tir.call_intrin("int32", "tir.tvm_storage_sync", "shared.dyn"))

    def calls(statement: Any) -> set[str]:
        nodes: list[Any] = []
        tir.stmt_functor.post_order_visit(statement, nodes.append)
        return {node.op.name.removeprefix("tir.") for node in nodes if isinstance(node, tir.Call)}

    def is_barrier(statement: Any) -> bool:
        return isinstance(statement, tir.Evaluate) and "tvm_storage_sync" in calls(statement)

    def joined(statements: list[Any]) -> Any:
        flat = [own for part in statements for own in (part.seq if isinstance(part, tir.SeqStmt) else [part])]
        kept = [flat[0], *(own for last, own in itertools.pairwise(flat) if not (is_barrier(last) and is_barrier(own)))]
        return tir.SeqStmt(kept) if len(kept) > 1 else kept[0]

    def mended(node: Any) -> Any:
        if isinstance(node, tir.SeqStmt):
            parts = []
            for own in joined(list(node.seq)).seq:
                is_copy = "ptx_cp_async" in calls(own) and not calls(own) & {"ptx_commit_group", "tvm_storage_sync"}
                parts += [barrier, own] if is_copy else [own]
            return joined(parts)
        if isinstance(node.body, tir.SeqStmt) and "call_extern" in calls(node) and "ptx_mma" not in calls(node):
            body = joined([own for own in node.body.seq if not is_barrier(own)])
            return joined([barrier, tir.For(node.loop_var, node.min, node.extent, tir.ForKind.UNROLLED, body), barrier])
        return None

    return function.with_body(tir.stmt_functor.ir_transform(function.body, None, mended, ["tir.SeqStmt", "tir.For"]))


def kernel(bitblas: Any, request: dict[str, Any]) -> dict[str, Any]:
    """CUDA source, and how to launch it."""
    tvm = bitblas.tvm
    function = scheduler(request["template"], request["problem"], request["decoder"]).apply_config(
        **request["schedule"]
    )
    function = function.with_attr("global_symbol", "bitblas_matmul")
    found: dict[str, Any] = {}
    build = tvm.get_global_func("target.build.tilelang_cuda")

    def keep_source(source: str, target: Any) -> str:
        found["source"] = str(source)
        return "// The parent compiles it."

    def keep_launch(module: Any, target: Any) -> Any:
        ((name, lowered),) = module.functions.items()
        extents = lowered.attrs["thread_extent"]
        found["name"] = str(name.name_hint)
        found["arguments"] = [str(parameter.name) for parameter in lowered.params]
        found["threads"] = [int(extents.get(f"threadIdx.{axis}", 1)) for axis in "xyz"]
        found["blocks"] = int(extents.get("blockIdx.x", 1))
        found["shared_bytes"] = int(lowered.attrs.get("dyn_shared_memory_buf", 0))
        mend = mend_barriers if request["template"] == "mma" else mend_products
        return build(tvm.IRModule({name: mend(tvm, lowered)}), target)

    tvm.register_func("tilelang_callback_cuda_compile", keep_source, override=True)
    tvm.register_func("target.build.tilelang_cuda", keep_launch, override=True)
    try:
        with tvm.transform.PassContext(config={"tir.use_async_copy": True, "tir.disable_cse_tir": True}):
            bitblas.tilelang.lower(function, tvm.target.Target(TARGET), runtime_only=True)
    finally:
        tvm.register_func("target.build.tilelang_cuda", build, override=True)
    return found


def main() -> None:
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # BitBLAS prints
        bitblas = import_bitblas(sys.argv[1])
        print("{}", file=answers, flush=True)
        for line in sys.stdin:
            try:
                answer = kernel(bitblas, json.loads(line))
            except (bitblas.tvm.TVMError, AssertionError, ValueError) as error:
                answer = {"error": (str(error).strip() or repr(error)).splitlines()[-1]}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
