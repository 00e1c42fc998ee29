"""Generations: small manifests that each name a state's objects. Renaming one into place is the commit."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from . import _disk
from ._errors import CheckpointError, Damaged
from ._objects import Listing

VERSION = 1
_MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class Manifest:
    identity: dict[str, Any]
    objects: Listing
    """Each after its parts. The last is the state itself."""
    generators: Listing
    """The object with the global generators, or nothing."""


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


class Generations:
    def __init__(self, folder: Path, drafts: Path) -> None:
        self._folder, self._drafts = folder, drafts

    def path(self, number: int) -> Path:
        return self._folder / f"{number:08}.json"

    def numbers(self) -> list[int]:
        """Newest first."""
        names = [path.stem for path in self._folder.glob("*.json")]
        return sorted({int(name) for name in names if re.fullmatch(r"[0-9]{8,}", name)}, reverse=True)

    def write(self, number: int, manifest: Manifest) -> None:
        content = {"version": VERSION, **asdict(manifest)}
        text = json.dumps({"sha256": _checksum(content), "content": content})
        if len(text) > _MAX_BYTES:
            raise CheckpointError("the identity and the list of saved values are over the limit of 256 MiB")
        with _disk.draft_in(self._drafts) as draft:
            draft.write_bytes(text.encode())
            _disk.install(draft, self.path(number))

    def read(self, number: int) -> Manifest:
        path = self.path(number)
        try:
            with path.open("rb") as file:
                envelope = json.loads(file.read(_MAX_BYTES))
            content = envelope["content"]
            if _checksum(content) != envelope["sha256"]:
                raise Damaged(f"the manifest {path} is damaged: its checksum does not hold")
            if content["version"] != VERSION:
                raise CheckpointError(
                    f"{path} has format version {content['version']!r}, and this release reads {VERSION}; "
                    "upgrade quant-checkpoint"
                )
            manifest = Manifest(dict(content["identity"]), dict(content["objects"]), dict(content["generators"]))
            _require_whole(manifest.objects, least=1)
            _require_whole(manifest.generators, least=0)
        except (ValueError, TypeError, LookupError, RecursionError):
            raise Damaged(f"the manifest {path} is torn or damaged") from None
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        return manifest


def _require_whole(listed: Listing, least: int) -> None:
    seen: set[str] = set()
    for name, entry in listed.items():
        if not (re.fullmatch(r"[0-9a-f]{64}", name) and type(entry["bytes"]) is int and seen >= set(entry["parts"])):
            raise ValueError(name)
        seen.add(name)
    if len(seen) < least:
        raise ValueError("no state")
