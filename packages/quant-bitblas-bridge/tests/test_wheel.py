"""The operators in the wheel, which were compiled where nothing could check them."""

import pytest
import torch
from bridge_cases import needs_gpu

import quant_bitblas_bridge as bridge
from quant_bitblas_bridge import _store
from quant_bitblas_bridge._generation import schedules, trial

SHIPPED = [pytest.param(compiled, id=compiled.config.name) for _, compiled in _store.stored(_store.SHIPPED)]
ABSENT = [pytest.param(None, marks=pytest.mark.skip(reason="this install holds no operators"))]
pytestmark = pytest.mark.parametrize("compiled", SHIPPED or ABSENT)


def test_it_has_the_tuned_schedules(compiled):
    for rows, schedule in schedules.tuned()[compiled.config].items():
        assert compiled.kernels[min(own for own in compiled.kernels if own >= rows)].schedule == schedules.text(
            schedule
        )


@needs_gpu
def test_it_matches_the_expanded_weight(compiled):
    config, generator = compiled.config, torch.Generator("cuda").manual_seed(1)
    tensors = trial.random_tensors(config, generator)
    matrix = bridge.dequantize(config, *map(tensors.get, ("qweight", "scales", "zeros")))
    for rows in (1, 3, 5, 16, 40, 129, 512):
        x = trial.random_input(config, rows, generator)
        expected = x.float() @ matrix.T + tensors.get("bias", 0)
        limit = {"float16": 1.5e-3, "bfloat16": 1e-2, "int8": 0}[config.A_dtype]
        assert (bridge.matmul(x, config, **tensors) - expected).norm() <= limit * expected.norm(), rows
