"""`quant eval`: what quantizing has cost."""

from pathlib import Path
from typing import Any

from .._errors import QuantError, about, log
from .._kernels import choose_device
from ..calibration._rows import Amount, RowMaker
from ..models._checkpoint import Checkpoint
from ..models._whole import context_length
from ..pipeline import _report
from ..runtime._adapter_folder import Adapter
from ..runtime._evaluate import block_errors, compare
from ..runtime._inspect import describe
from ..runtime._load import load_checkpoint
from ._output import print_json, print_table, printable
from ._page import COLUMNS, Evaluated, adapter_note, cells

_DRAWN_ROWS = 4


def _layer_errors(checkpoint: Checkpoint) -> dict[str, float]:
    """Only our own results record them."""
    if not (checkpoint.folder / _report.FILE).is_file():
        return {}
    try:
        return {str(module.name): float(module.error) for module in _report.read_report(checkpoint.folder).modules}
    except (ValueError, TypeError, OverflowError) as error:
        log.warning("The page will lack each layer's error: %s", error)
        return {}


def evaluate(
    models: list[str],
    reference: str,
    text: Path,
    rows: int | None,
    seq_len: int | None,
    device: str,
    dtype: str,
    backend: str,
    in_detail: bool,
    adapter: str | None = None,
) -> list[Evaluated]:
    original, checkpoints = Checkpoint(reference), [Checkpoint(model) for model in models]
    adapter_bytes = 0 if adapter is None else Adapter(adapter).stored_bytes
    descriptions = [describe(checkpoint, choose_device(device)) for checkpoint in checkpoints]
    config = original.config().get_text_config()
    amount = Amount(rows, seq_len, 16, 512, context_length(config))
    token_rows = RowMaker(lambda: original.tokenizer, config.vocab_size, amount, start_token=False).rows(text)
    baseline = load_checkpoint(original, device, dtype, backend)
    results = []
    for name, checkpoint, description in zip(models, checkpoints, descriptions, strict=True):
        with about(name):
            if (size := checkpoint.config().get_text_config().vocab_size) != config.vocab_size:
                raise QuantError(f"its vocabulary has {size} tokens, and the reference's {config.vocab_size}")
            model = load_checkpoint(checkpoint, device, dtype, backend, adapter)
            scores: dict[str, Any] = {"model": name, **compare(model, baseline, token_rows)}
            by_block = block_errors(model, baseline, token_rows[:_DRAWN_ROWS]) if in_detail else []
            del model
        scores |= {key: description[key] for key in ("bits_per_weight", "bytes")}
        if adapter is not None:
            scores |= {"adapter": adapter, "adapter_bytes": adapter_bytes}
        results.append(
            Evaluated(scores, description["layers"], _layer_errors(checkpoint) if in_detail else {}, by_block)
        )
    return results


def show(results: list[Evaluated], as_json: bool) -> None:
    if as_json:
        print_json([result.scores for result in results])
        return
    print_table([COLUMNS, *map(cells, results)])
    print("{tokens} tokens; the reference's perplexity is {reference_perplexity:.3f}.".format(**results[0].scores))
    if note := adapter_note(results):
        print(printable(note))
