from collections.abc import Sequence

def driver_version() -> int: ...

class Kernel:
    def __init__(
        self,
        device: int,
        image: bytes,
        name: str,
        arguments: Sequence[str],
        threads: Sequence[int],
        blocks: int,
        block_rows: int,
        shared_bytes: int,
        row_bytes: Sequence[int],
        /,
    ) -> None: ...
    def launch(self, addresses: Sequence[int], rows: int, stream: int, /) -> None: ...
