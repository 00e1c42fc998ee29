from collections.abc import Sequence

_Segment = tuple[int, int, int, int, int, int, int, int, int]

cuda_architectures: str
cuda_max_segments: int

def cpu_instruction_sets() -> list[str]: ...
def cpu_search(
    targets: int, values: int, states: int, tiles: int, half_bits: int, codebook: int, isa: str, threads: int, /
) -> None: ...
def cpu_search_pruned(
    targets: int, values: int, states: int, tiles: int, half_bits: int, codebook: int, width: int, threads: int, /
) -> None: ...
def cpu_reconstruct(trellis: int, q: int, k: int, n: int, half_bits: int, codebook: int, threads: int, /) -> None: ...
def cpu_matmul(
    x: int, rows: int, k: int, in_features: int, segments: Sequence[_Segment], isa: str, threads: int, /
) -> None: ...
def cuda_unavailable_reason() -> str: ...
def cuda_search_history_bytes(half_bits: int, /) -> int: ...
def cuda_search(
    targets: int,
    values: int,
    states: int,
    tiles: int,
    half_bits: int,
    codebook: int,
    history: int,
    counter: int,
    blocks: int,
    stream: int,
    /,
) -> None: ...
def cuda_reconstruct(trellis: int, q: int, k: int, n: int, half_bits: int, codebook: int, stream: int, /) -> None: ...
def cuda_dequantize(segment: _Segment, k: int, dtype: int, stream: int, /) -> None: ...
def cuda_hadamard(
    x: int, y: int, pre: int, post: int, scale: float, rows: int, columns: int, dtype: int, stream: int, /
) -> None: ...
def cuda_matmul(
    source: Sequence[int], segments: Sequence[_Segment], plan: Sequence[int], workspace: int, stream: int, /
) -> int: ...
