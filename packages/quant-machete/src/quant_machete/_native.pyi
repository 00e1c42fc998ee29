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
def round_rows(
    x: int, stride: int, type: int, rows: int, inputs: int, to: int, scales: int, how: Sequence[int], stream: int, /
) -> None: ...
def qqq_widen(items: int, form: Sequence[int], to: int, stream: int, /) -> None: ...
def qqq_product(
    items: int,
    channel_scales: int,
    bias: int,
    form: Sequence[int],
    x: int,
    x_stride: int,
    row_scales: int,
    rows: int,
    type: int,
    y: int,
    plan: Sequence[int],
    stream: int,
    cuts: Sequence[int],
    grouping: Sequence[int],
    /,
) -> None: ...
def rotate(
    tables: int,
    x: int,
    x_stride: int,
    group_stride: int,
    y: int,
    choices: int,
    sizes: Sequence[int],
    type: int,
    how: Sequence[int],
    stream: int,
    /,
) -> None: ...
def add_low_rank(
    x: Sequence[int],
    shape: Sequence[int],
    a: Sequence[int],
    parts: Sequence[Sequence[object]],
    inner: int,
    choices: int,
    experts: int,
    bfloat: bool,
    stream: int,
    /,
) -> None: ...
