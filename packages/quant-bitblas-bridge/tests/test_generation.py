"""Real BitBLAS and real nvcc, with no GPU."""

import json
import subprocess
import sys

import pytest
import torch
from bridge_cases import case, needs_generator

import quant_bitblas_bridge as bridge
from quant_bitblas_bridge import Config, _store
from quant_bitblas_bridge.__main__ import main
from quant_bitblas_bridge._generation import child, schedules, source, toolchain

COMMAND = [sys.executable, "-m", "quant_bitblas_bridge"]
FATBIN = bytes.fromhex("50ed55ba")

# What `bitblas.Matmul.transform_weight` runs on the codes.
THEIR_PACKING = """
import json, runpy, sys, torch
bitblas = runpy.run_path(sys.argv[1])["import_bitblas"](sys.argv[2])
from bitblas.ops.lop3_permutate import LOP3Permutate, LOP3PermutateConfig
from bitblas.ops.quant_compress import QuantCompress, QuantCompressConfig
results, llvm = [], bitblas.tvm.target.Target("llvm")
for activations, weights, fast, bits, codes in json.load(sys.stdin):
    fast = bitblas.MatmulConfig(M=1, N=16, K=64, A_dtype=activations, W_dtype=weights, fast_decoding=fast).fast_decoding
    sizes = {"M": 16, "N": 64, "storage_dtype": "int8", "dequantize_bits": bits}
    packed = QuantCompress(QuantCompressConfig(input_dtype="int8", **sizes), target=llvm)(torch.tensor(codes).char())
    if fast:
        packed = LOP3Permutate(LOP3PermutateConfig(datatype=activations, **sizes), target=llvm)(packed)
    results.append(packed.tolist())
print(json.dumps(results))
"""


@needs_generator
def test_packing_is_that_of_bitblas():
    forms = [("float16", "uint1", False), ("int8", "int4", True), ("bfloat16", "uint4", None)]
    forms += [("float16", weights, None) for weights in ("uint4", "uint2", "nf4")]
    forms += [("int8", weights, None) for weights in ("int4", "int2", "uint1")]
    configs = [Config(64, 16, A_dtype=a, W_dtype=w, fast_decoding=fast) for a, w, fast in forms]
    generator = torch.Generator().manual_seed(0)
    codes = [torch.randint(2**own.bits, (16, 64), dtype=torch.uint8, generator=generator) for own in configs]
    request = [[*form, config.bits, own.tolist()] for form, config, own in zip(forms, configs, codes, strict=True)]
    with toolchain.toolchain([80]) as tools:
        command = [sys.executable, "-c", THEIR_PACKING, child.__file__, tools._folder / "libcuda.so.1"]
        output = subprocess.check_output(command, input=json.dumps(request), text=True, cwd=tools._folder)
    for config, own, theirs in zip(configs, codes, json.loads(output.splitlines()[-1]), strict=True):
        assert bridge.pack(own, config).tolist() == theirs, config.name
        assert bridge.unpack(torch.tensor(theirs, dtype=torch.int8), config).equal(own)


@needs_generator
def test_two_processes_make_one_real_operator_between_them(cache, tmp_path, monkeypatch, capsys):
    (work := tmp_path / "work").mkdir()
    (work / "out.log").write_text("mine")  # importing BitBLAS empties a file of this name
    monkeypatch.chdir(work)
    command = [*COMMAND, "generate", "1024X256", "--group-size=128", "--zeros=Original", "--arch", "80", "90"]
    runs = [subprocess.Popen([*command, "--rows", "64"], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = sorted(run.communicate()[0] for run in runs)
    ((path, compiled),) = _store.stored(cache)
    assert outputs == [f"{path}\n", "All are at hand. --force makes them again.\n"]
    assert compiled.config == bridge.Linear(**case("float16", "uint4", "original")).config
    assert (compiled.architectures, list(compiled.kernels), compiled.tuned_on) == ([80, 90], [1, 64], None)
    for kernel in compiled.kernels.values():
        assert kernel.image.startswith(FATBIN)
        assert kernel.arguments == ["A", "B", "C", "Scale", "Zeros", "m"]
    main(["list"])
    assert capsys.readouterr().out == f"cache\t{compiled.config.name}\t{path.stem}\n"
    assert not {"bitblas", "tvm", "tilelang"} & set(sys.modules)
    assert {path.name: path.read_text() for path in work.iterdir()} == {"out.log": "mine"}


@needs_generator
def test_our_decoders_compile_and_a_failure_costs_one_kernel(monkeypatch):
    sources, completed = [], source.completed
    monkeypatch.setattr(source, "completed", lambda *given: sources.append(given[-1]) or completed(*given))
    forms = [("bfloat16", "uint8", "quantized"), ("float16", "nf4"), ("bfloat16", "e4m3_float8"), ("int8", "int4")]
    configs, tiles = [bridge.Linear(**case(*form)).config for form in forms], schedules.Tiles(1, 2, 16, 16, 64, 2)
    with toolchain.toolchain([80]) as tools:
        with pytest.raises(toolchain.KernelError, match="BitBLAS failed"):
            tools.kernel(configs[0], schedules.Vector(0, 0)).result()
        tools._idle.queue[-1]._start().kill()
        with pytest.raises(toolchain.KernelError, match="BitBLAS failed"):
            tools.kernel(configs[0], schedules.Vector(1, 32)).result()
        assert all(tools.kernel(config, tiles).result().image.startswith(FATBIN) for config in configs)
    for text in sources:  # no stage is refilled before every warp has read it
        assert all(
            "__syncthreads" in part.split("tl::cp_async_gs")[0]
            for part in text.split("mma.sync")[1:]
            if "tl::cp_async_gs" in part
        )
        assert "atomicAdd" not in text


@needs_generator
def test_a_broken_install_gives_its_own_reason(cache, tmp_path, monkeypatch):
    (tmp_path / "decorator.py").write_text("raise ImportError('half installed')")  # TVM imports it
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="BitBLAS does not start: ImportError: half installed"):
        main(["generate", "64x64", "--arch", "90", "--rows", "1"])


def test_the_error_says_what_to_install(cache, monkeypatch):
    monkeypatch.setattr(toolchain, "_nvcc", lambda: None)
    monkeypatch.setattr(toolchain, "_version", lambda package: None)
    with pytest.raises(
        SystemExit, match=r"pip install .*\[generate\].*nvcc: install the CUDA toolkit|x86-64 Linux only"
    ):
        main(["generate", "64x64", "--arch", "90"])
    assert not cache.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["64x100", "--arch", "90"], "out_features is 100"),
        (["../other", "--arch", "90"], "is not an operator's name"),
        (["64x64", "--arch", "90", "--rows", "0"], "rows to tune for"),
        (["64x64", "--arch", "90", "--device", "cuda"], "either a device, or architectures"),
        (["64x64", "--device", "cpu"], "NVIDIA GPUs only"),
        pytest.param(["64x64", "--arch", "70"], "cannot build for sm_70", marks=needs_generator),
    ],
)
def test_mistakes_get_one_message(cache, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["generate", *arguments])


def test_tuned_operators_get_their_own_schedules():
    assert len(schedules.tuned()) > 100
    for config, buckets in schedules.tuned().items():
        assert {rows: schedules.candidates(config, rows)[0] for rows in schedules.ROWS} == buckets


@pytest.mark.parametrize("activations", ["float16", "int8"])
def test_every_size_has_a_schedule(activations):
    for inputs, outputs in torch.randint(1, 300, (40, 2), generator=torch.Generator().manual_seed(0)).tolist():
        config = Config(16 * inputs, 16 * outputs, A_dtype=activations, W_dtype="int2")
        assert all(schedules.candidates(config, rows) for rows in (1, 7, 100, 5000))
