"""Times the plans that quant-machete could choose, and shows how far its choice is from the best."""

import argparse
import functools
import json
from unittest import mock

import torch
from bench_machete import BLOCKS, Layer, layer_count, microseconds, random_weight

import quant_machete
from quant_machete import _devices, _plan


def candidates(rows: int, k: int, n: int, item_bytes: int, gpu: _devices.Gpu) -> list[_plan.Plan]:
    timed = sorted(_plan.tilings(rows, k, n, item_bytes, gpu))
    return [plan for time, plan in timed if time < 2 * timed[0][0]] + [_plan.streaming(rows, n, gpu)] * (rows <= 32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 16, 32, 64, 128, 256, 512, 2048])
    options = parser.parse_args()
    gpu = _devices.gpu(torch.device("cuda", 0))
    print(json.dumps(gpu._asdict()))
    for k, n in (shape for block in options.blocks for shape in BLOCKS[block]):
        weights = [random_weight(k, n) for _ in range(layer_count(k, n, 4))]
        layers: list[Layer] = [functools.partial(quant_machete.matmul, weight=weight) for weight in weights]
        for rows in options.rows:
            x, sizes = (
                torch.randn(rows, k, dtype=torch.float16, device="cuda"),
                (rows, k, n, weights[0].items.shape[3], gpu),
            )
            chosen, times = _plan.plan(*sizes), {}
            for plan in dict.fromkeys([chosen, *candidates(*sizes)]):
                with mock.patch.object(_plan, "plan", lambda *_, plan=plan: plan):
                    times[plan] = round(microseconds(layers, x, replays=3), 2)
            ranked = sorted(times.items(), key=lambda pair: pair[1])
            loss = round(times[chosen] / ranked[0][1], 3)
            print(json.dumps({"rows": rows, "k": k, "n": n, "chosen_over_best": loss, "plans": ranked}), flush=True)


if __name__ == "__main__":
    main()
