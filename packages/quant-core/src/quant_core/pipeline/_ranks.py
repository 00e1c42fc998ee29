"""The processes that share a run, over torch.distributed. One process alone needs none of it."""

import contextlib
import datetime
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .._errors import QuantError, first_line
from .._kernels import choose_device
from ._parcel import Parcel

# The others wait while rank 0 checks a large run's state, or publishes. A dead rank is noticed at once.
_PATIENCE = datetime.timedelta(hours=6)


class _OtherRank(QuantError):
    """The cause lies elsewhere, so there is nobody to tell."""


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def _wire(self) -> torch.device:
        return self.device if self.device.type == "cuda" and "nccl" in dist.get_backend() else torch.device("cpu")

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise _OtherRank(
                f"rank {self.rank} has lost another rank, whose output should say why ({first_line(error)})"
            ) from error

    def check_in(self, failure: str | None = None) -> None:
        """Opens every exchange. So a rank that has failed can meet the others at their next one, and tell them."""
        if self.count == 1:
            return
        failed = torch.tensor([self.rank if failure else self.count], device=self._wire)
        with self._talking():
            dist.all_reduce(failed, dist.ReduceOp.MIN)
        if (rank := int(failed)) < self.count:
            message = self._broadcast(rank, Parcel(failure)).info
            if not failure:
                raise _OtherRank(f"rank {rank} has stopped: {message}")

    def add_up(self, tensors: Iterable[torch.Tensor]) -> None:
        """In place. One at a time, so that the order of the additions does not depend on which go together."""
        self.check_in()
        for tensor in tensors if self.count > 1 else ():
            total = tensor.to(self._wire)
            with self._talking():
                dist.all_reduce(total)
            tensor.copy_(total)

    def from_rank(self, rank: int, parcel: Parcel | None) -> Parcel:
        """That rank's parcel. The others' are ignored."""
        self.check_in()
        return self._broadcast(rank, parcel or Parcel())

    def gather(self, parcel: Parcel) -> list[Parcel]:
        """Everyone's, by rank."""
        self.check_in()
        return [self._broadcast(rank, parcel) for rank in range(self.count)]

    def _broadcast(self, rank: int, parcel: Parcel) -> Parcel:
        if self.count == 1:
            return parcel
        content = bytearray(parcel.to_bytes() if rank == self.rank else 0)
        size = torch.tensor([len(content)], device=self._wire)
        with self._talking():
            dist.broadcast(size, rank)
            content = content or bytearray(int(size))
            on_host = torch.frombuffer(content, dtype=torch.uint8)
            on_wire = on_host.to(self._wire)
            dist.broadcast(on_wire, rank)
        on_host.copy_(on_wire)
        return Parcel.from_bytes(bytes(content))

    def share(self, count: int) -> slice:
        """This rank's part of so many rows."""
        if count < self.count:
            raise QuantError(f"{self.count} ranks need at least as many calibration rows, and there are {count}")
        return slice(self.rank, None, self.count)


def launched_together() -> bool:
    """Whether torchrun, or a launcher like it, has started this process as one of several."""
    return os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ


@contextlib.contextmanager
def joined(device: torch.device | str | None, distributed: bool) -> Iterator[Ranks]:
    """Uses the caller's process group if there is one, and otherwise makes one from the environment."""
    if not distributed:
        yield Ranks(choose_device(device))
        return
    if not dist.is_available():
        raise QuantError("this build of torch has no torch.distributed")
    if str(device) in ("None", "auto", "cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}"
    device = choose_device(device)
    with contextlib.ExitStack() as exits:
        if device.type == "cuda":
            exits.enter_context(torch.cuda.device(device))
        if not dist.is_initialized():
            try:
                dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
            except (ValueError, RuntimeError) as error:
                raise QuantError(f"the ranks cannot meet: {first_line(error)}. Start them with torchrun") from error
            exits.callback(dist.destroy_process_group)
        ranks = Ranks(device, dist.get_rank(), dist.get_world_size())
        try:
            yield ranks
        except (QuantError, OSError) as error:
            if not isinstance(error, _OtherRank):
                with contextlib.suppress(_OtherRank):
                    ranks.check_in(str(error) or type(error).__name__)
            raise
        ranks.check_in()
