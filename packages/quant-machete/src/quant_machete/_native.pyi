from collections.abc import Sequence

architectures: str

def unavailable_reason() -> str: ...
def resident_clusters(size: int, /) -> int: ...
def gather(
    source: int,
    row_stride: int,
    step: int,
    order: int,
    inputs: int,
    to: int,
    rows: int,
    width: int,
    how: Sequence[int],
    stream: int,
    /,
) -> None: ...
def dequantize(items: int, form: Sequence[int], to: int, type: int, stream: int, /) -> None: ...
def product(
    items: int,
    bias: int,
    form: Sequence[int],
    x: int,
    x_stride: int,
    order: int,
    rows: int,
    width: int,
    bfloat: bool,
    y: int,
    plan: Sequence[int],
    stream: int,
    cuts: Sequence[int],
    grouping: Sequence[int],
    /,
) -> None: ...
