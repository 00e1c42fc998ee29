import exl3_reference as reference
import pytest
import torch
from exl3_reference import error, noise, random_weight

import quant_exl3_kernels as kernels


def random_stack(k, n, bits, codebook, device, bias=True, count=5):
    weights = [random_weight(k, n, bits, codebook, device, bias, seed) for seed in range(count)]
    names = ("trellis", "suh", "svh", "bias")[: 3 + bias]
    tensors = [torch.stack([getattr(weight, name) for weight in weights]) for name in names]
    return kernels.Stack(*tensors, codebook=codebook, in_features=k, out_features=n)


def check(x, stacks, choices, outputs):
    for stack, y in zip(stacks, outputs, strict=True):
        assert y.shape == (*x.shape[:2], stack.out_features)
        for rows, choice, found in zip(x, choices.tolist(), y, strict=True):
            if 0 <= choice < len(stack):
                assert error(found, reference.linear(rows, stack[choice])) < (
                    4e-3 if x.dtype == torch.bfloat16 else 1e-3
                )
            else:
                assert not found.any()


@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, torch.bfloat16), (3, torch.float32), (16, torch.half), (70, torch.half)]
)
def test_each_group_takes_its_own_matrix(device, rows, dtype):
    stacks = [random_stack(600, 130, 4, "mul1", device), random_stack(600, 256, 3, "mcg", device, bias=False)]
    x, choices = noise(7, rows, 600).to(device, dtype), torch.tensor([-1, 4, 0, 5, 4, 2**40, 2], device=device)
    for view in (x, x[:1].expand_as(x), x.transpose(0, 1).contiguous().transpose(0, 1)):
        check(view, stacks, choices, kernels.linear_grouped(view, stacks, choices))
    assert kernels.linear_grouped(x[:0], stacks, choices[:0])[0].shape == (0, rows, 130)


def test_groups_compile_into_one_graph(device):
    stacks, choices = [random_stack(128, 128, 4, "mul1", device)], torch.tensor([3, 1], device=device)
    compiled = torch.compile(lambda x: kernels.linear_grouped(x, stacks, choices), fullgraph=True, backend="aot_eager")
    x = noise(2, 2, 128).half().to(device)
    check(x, stacks, choices, compiled(x))


@pytest.mark.parametrize("rows", [1, 16])
def test_a_captured_graph_sees_new_choices(gpu, rows):
    stacks, x = [random_stack(512, 256, 4, "mul1", gpu)], noise(3, rows, 512).half().to(gpu)
    choices, graph = torch.zeros(3, dtype=torch.int64, device=gpu), torch.cuda.CUDAGraph()
    kernels.linear_grouped(x, stacks, choices)
    with torch.cuda.graph(graph):
        outputs = kernels.linear_grouped(x, stacks, choices + 1)
    for new in ([0, 1, 2], [3, 4, -1]):
        choices.copy_(torch.tensor(new))
        graph.replay()
        check(x, stacks, choices + 1, outputs)


def test_bad_groups_are_named():
    stack, x, choices = random_stack(128, 128, 4, "mul1", "cpu"), noise(2, 1, 128), torch.tensor([0, 1])
    for arguments, message in [
        ((x[0], [stack], choices), "groups, rows"),
        ((x, [stack], choices[:1]), "groups, rows"),
        ((x, [stack], choices.int()), "int64"),
        ((x, [stack, random_stack(128, 128, 4, "mul1", "cpu", count=2)], choices), "equally many"),
        ((x.clone().requires_grad_(), [stack], choices), "no gradients"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kernels.linear_grouped(*arguments)
    with pytest.raises(ValueError, match=r"suh has shape \[2, 128\]"):
        kernels.Stack(stack.trellis, stack.suh[:2], stack.svh, codebook="mul1")
