"""Real operators on a GPU."""

import json
import subprocess
import sys
import threading

import pytest
import torch
from bridge_cases import CASES, case, error, filled, gptq_module, label, needs_generator, needs_gpu

import quant_bitblas_bridge as bridge
from quant_bitblas_bridge import _store
from quant_bitblas_bridge._generation import source

pytestmark = [needs_gpu, needs_generator]
LIMIT = {"float16": 1.5e-3, "bfloat16": 1e-2, "int8": 0}
USUAL = CASES[0]


@pytest.fixture(scope="module", autouse=True)
def _operators():
    """Made without a GPU, so that nothing has checked them yet."""
    major, minor = torch.cuda.get_device_capability()
    bridge.generate([bridge.Linear(**arguments).config for arguments in CASES], architectures=[10 * major + minor])


@pytest.fixture
def usual():
    layer, matrix, _ = filled(USUAL)
    return layer.cuda(), lambda x: x.detach().float().cpu() @ matrix.T


def activations(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


@pytest.mark.parametrize("arguments", CASES, ids=label)
def test_operators_match_a_float32_reference(arguments):
    layer, matrix, bias = filled(arguments)
    layer.cuda()
    limit = 1e-3 if arguments.get("out_dtype") == "float16" else LIMIT[arguments["A_dtype"]]
    for rows in (1, 3, 5, 16, 40, 129, 512):
        x = torch.randn(rows, layer.in_features, generator=torch.Generator().manual_seed(rows))
        x = (x * 40).clamp(-128, 127).to(torch.int8) if arguments["A_dtype"] == "int8" else x.to(layer.torch_dtype)
        y = layer(x.cuda())
        assert y.dtype == layer.config.output_type
        assert error(y, x.double() @ matrix.double().T + bias) <= limit, rows
        assert layer(x.cuda()).equal(y)


def test_large_products_do_not_overflow_before_they_are_summed():
    layer = bridge.Linear(**USUAL)
    layer.load_and_transform_weight(torch.tensor([0, 14]).repeat(256, 512), torch.ones(256, 8), torch.full((256, 8), 7))
    for rows in (1, 16):
        assert not layer.cuda()(torch.full((rows, 1024), 6e4).half().cuda()).any()


def test_any_view_and_any_output(usual):
    layer, expected = usual
    views = (
        activations(2, 3, 1024),
        activations(1024),
        activations(1024, 5).T,
        activations(3 * 1024 + 1)[1:].view(3, -1),
    )
    for x in views:
        assert error(layer(x), expected(x)) < 1e-3
    assert layer(activations(0, 1024)).shape == (0, 256)
    x = activations(5, 1024)
    wanted = expected(x)
    for output in (activations(5, 256), activations(256, 5).T, x.view(-1)[: 5 * 256].view(5, 256)):
        assert layer(x, output) is output
        assert error(output, wanted) < 1e-3


def test_more_rows_than_a_grid_holds():
    layer, matrix, _ = filled(case("float16", "uint1", "original", size=(48, 16), group_size=16))
    x = activations(140_000, 48)
    assert error(layer.cuda()(x), x.float().cpu() @ matrix.T) < 1e-3


@pytest.mark.parametrize("rows", [1, 40])
def test_a_graph_sees_new_inputs(usual, rows):
    (layer, expected), x, graph = usual, activations(rows, 1024), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert error(y, expected(x)) < 1e-3


def test_a_new_thread_and_a_side_stream(usual):
    (layer, expected), x, found = usual, activations(5, 1024), []
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(10**7)
            found.append(layer(2 * x))
            stream.synchronize()

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert error(found[0], expected(2 * x)) < 1e-3


def test_compiling_and_gradients(usual):
    (layer, expected), x = usual, activations(5, 1024).requires_grad_()
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        y = run(x)
        assert error(y.detach(), expected(x)) < 1e-3
        assert error(torch.autograd.grad(y.sum(), x)[0][0], expected(torch.eye(1024)).sum(1)) < 2e-3


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_with_act_order(bits):
    module, matrix = gptq_module(bits, 1, size=(1024, 256), group=128, act_order=True)
    layer, x = bridge.Linear(**case("float16", f"uint{bits}", "quantized")), activations(5, 1024)
    layer.repack_from_gptq(module)
    assert error(layer(x), x.float().cpu() @ matrix.T) < 1e-3


def test_a_first_call_tunes_and_the_next_process_needs_no_bitblas(cache):
    arguments = case("float16", "nf4", size=(512, 128), opt_M=[16], enable_tuning=True)
    (layer, matrix, _), x = filled(arguments), activations(5, 512)
    assert error(layer.cuda()(x), x.float().cpu() @ matrix.T) < 1.5e-3
    ((_, compiled),) = _store.stored(cache)
    assert compiled.tuned_on == torch.cuda.get_device_name()
    assert list(compiled.kernels) == [1, 16]
    program = (
        "import json, subprocess, sys, torch, quant_bitblas_bridge as bridge; del subprocess.Popen\n"
        "bridge.Linear(**json.loads(sys.argv[1])).cuda()(torch.ones(512).half().cuda())\n"
        "assert not {'bitblas', 'tvm', 'tilelang'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, json.dumps(arguments)], check=True)


def test_warmup_saves_its_result_discards_wrong_kernels_and_spares_graphs(cache, monkeypatch):
    (layer, matrix, _), x = filled(case("float16", "nf4", size=(512, 128), opt_M=1)), activations(1, 512)
    layer.cuda()(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    ((_, first),) = _store.stored(cache)
    completed, threads = source.completed, first.kernels[1].threads

    def broken(config, schedule, generated):  # which makes those kernels the fastest
        is_victim = f"__launch_bounds__({threads[0] * threads[1]})" in generated
        return completed(config, schedule, generated.replace("ko < ", "ko < 0 * ") if is_victim else generated)

    monkeypatch.setattr(source, "completed", broken)
    layer.warmup(topk=3)
    (tuned,) = (own for _, own in _store.stored(cache) if own.tuned_on)
    assert tuned.kernels[1].threads != threads
    graph.replay()
    assert max(error(own, x.float().cpu() @ matrix.T) for own in (y, layer(x))) < 1.5e-3
