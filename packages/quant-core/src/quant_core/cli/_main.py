"""The commands, and how their mistakes are reported."""

import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Argument, Option

from .._errors import QuantError, first_line, log
from .._kernels import choose_device
from ..formats import _adapter
from ..formats._integer_config import METHODS as INTEGER_METHODS
from ..formats._integer_config import method_of
from ..methods._awq import AWQ
from ..methods._exl3 import EXL3
from ..methods._gptq import GPTQ
from ..methods._integer import RTN
from ..methods._paro import ParoQuant
from ..methods._qqq import QQQ
from ..models._checkpoint import Checkpoint
from ..pipeline._export import FORMATS, export
from ..pipeline._job import Job, Options
from ..pipeline._quantize import run
from ..pipeline._ranks import joined, launched_together
from ..runtime._inspect import describe
from ..runtime._load import load_checkpoint
from . import _bench, _doctor, _eval, _generate, _operators, _page
from ._dry_run import print_plan
from ._output import print_json, print_table, printable

METHODS: dict[str, Any] = {method.name: method for method in (EXL3, GPTQ, AWQ, RTN, QQQ, ParoQuant)}

app = typer.Typer(
    help="Shrink a Hugging Face language model to 1-8 bits per weight, and run it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, Argument(help="A folder or a Hub id.", show_default=False)]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, ...; auto is a GPU if there is one.")]
Backend = Annotated[str, Option(help="auto, exl3, machete, bitblas or torch.")]
Dtype = Annotated[str, Option(help="auto, float32, bfloat16 or float16.")]
Graphs = Annotated[bool, Option(help="On a GPU, run each step as one CUDA graph.")]
Adapter = Annotated[str | None, Option(help="A PEFT LoRA to apply: a folder, such as MODEL/eora, or a Hub id.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


@app.command("quantize")
def quantize_command(
    model: Model,
    out: Annotated[Path, Argument(help="The folder to create.", show_default=False)],
    method: Annotated[str, Option(help="The format and solver: exl3, gptq, awq, rtn, qqq or paro.")] = "exl3",
    bits: Annotated[
        float | None,
        Option(help="The mean rate, by default 4. It may be fractional: 1 to 8 for exl3, 2 to 8 for gptq and rtn."),
    ] = None,
    size: Annotated[str | None, Option(help="In place of --bits: the most that OUT may take, such as 6GB.")] = None,
    effort: Annotated[str, Option(help="fast, default or max: more time for less loss.")] = "default",
    allocation: Annotated[
        Path | None, Option(help="Reuse the rates of an earlier result: its folder or its quant_allocation.json.")
    ] = None,
    whole_bits: Annotated[
        bool, Option("--whole-bits", help="Choose no half bits, which GPTQModel cannot read.")
    ] = False,
    head_bits: Annotated[
        float | None, Option(help="16 keeps the head plain. That is the default, but for exl3's untied heads: 6.")
    ] = None,
    codebook: Annotated[str | None, Option(help="exl3: mul1 (default), mcg or 3inst.")] = None,
    out_scales: Annotated[str | None, Option(help="exl3: scale outputs auto (default), always or never.")] = None,
    group_size: Annotated[
        int | None, Option(help="All but exl3: 32, 64, 128 (default), or -1 for per channel.")
    ] = None,
    sym: Annotated[
        bool | None, Option("--sym/--asym", help="gptq, rtn, awq: no zero points, or one a group (awq's default).")
    ] = None,
    act_order: Annotated[str | None, Option(help="gptq: static (default), g_idx or none.")] = None,
    search: Annotated[bool | None, Option(help="gptq (on by default), rtn: search for each group's scale.")] = None,
    drift: Annotated[float | None, Option(help="All but rtn: the share of earlier error to repair; 0.5.")] = None,
    feedback: Annotated[bool | None, Option(help="awq: pass rounding errors on, as gptq does. On by default.")] = None,
    steps: Annotated[int | None, Option(help="paro: how long each rotation is trained; 30.")] = None,
    eora_rank: Annotated[int, Option(help="Also write OUT/eora, an adapter of this rank that repairs error.")] = 0,
    calibration: Annotated[
        Path | None, Option(help="Text, JSON, JSON Lines, CSV or safetensors. By default the model samples its own.")
    ] = None,
    rows: Annotated[int | None, Option(help="Calibration rows. By default 128 on a GPU, 32 on a CPU.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens per row. By default 2048 on a GPU, 512 on a CPU.")] = None,
    override: Annotated[
        list[str] | None, Option(help="'REGEX:bits=6' or 'REGEX:skip'. Repeatable; the last wins.")
    ] = None,
    device: Device = "auto",
    seed: Annotated[int, Option(help="For the rotations and the sampled calibration.")] = 0,
    max_memory: Annotated[
        str | None, Option(help="A cap on the device's memory, such as 8GB. Activations beyond it go to disk.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, size, memory and disk, and stop.")] = False,
) -> None:
    """Quantize MODEL into the new folder OUT. The same command resumes an interrupted run."""
    if method.lower() not in METHODS:
        raise QuantError(f"method is {method!r}; this release has {', '.join(METHODS)}")
    given: dict[str, object] = {"codebook": codebook, "out_scales": out_scales, "group_size": group_size, "sym": sym}
    given |= {"act_order": act_order, "search": search, "drift": drift, "feedback": feedback, "steps": steps}
    changes = {
        name: value.lower() if isinstance(value, str) else value for name, value in given.items() if value is not None
    }
    if bits is not None and size is not None:
        raise QuantError("--size chooses the rates; give it or --bits")
    settings = METHODS[method.lower()](4.0 if bits is None else bits).changed(**changes)
    options = Options(
        method=settings,
        calibration=calibration,
        rows=rows,
        seq_len=seq_len,
        head_bits=head_bits,
        overrides=override or (),
        seed=seed,
        max_memory=max_memory,
        effort=effort.lower(),
        size=size,
        allocation=allocation,
        whole_bits=whole_bits,
        eora_rank=eora_rank,
    )
    together = launched_together()
    if dry_run:
        with joined(device, together) as ranks:
            if ranks.leads:
                print_plan(Job(model, out, options, ranks))
        return
    try:
        report = run(model, out, options, device, progress=True, distributed=together)
    except KeyboardInterrupt as stop:
        raise typer.Exit(128 + getattr(stop, "signal", signal.SIGINT)) from None
    if together and os.environ["RANK"] != "0":
        return
    print(
        f"{printable(out)}: {len(report.modules)} layers at {report.bits_per_weight:.2f} bits per weight, "
        f"with padding and scales; {_megabytes(out):.1f} MB in all; made in {report.seconds:.0f} s."
    )
    if eora_rank:
        print(f"To apply its adapter, pass --adapter {printable(out / _adapter.FOLDER)}")


@app.command("export")
def export_command(
    model: Model,
    out: Annotated[Path, Argument(help="The folder to create.", show_default=False)],
    form: Annotated[str, Option("--format", help=f"{', '.join(FORMATS)}.", show_default=False)],
    dtype: Annotated[
        str | None, Option(help="For float: float16, bfloat16 or float32. By default the model's.")
    ] = None,
) -> None:
    """Convert MODEL to another integer format without loss, or decode any format to plain floats."""
    export(model, out, form, dtype=dtype)
    print(f"{printable(out)}: {form.lower()}; {_megabytes(out):.1f} MB in all.")


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in Path(os.path.expanduser(folder)).rglob("*") if path.is_file()) / 1e6


@app.command("generate")
def generate_command(
    model: Model,
    prompt: Annotated[str, Argument(show_default=False)],
    max_new_tokens: Annotated[int, Option(min=1)] = 256,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    device: Device = "auto",
    dtype: Dtype = "auto",
    backend: Backend = "auto",
    seed: Annotated[int, Option(min=0, max=2**63 - 1)] = 0,
    graphs: Graphs = True,
    adapter: Adapter = None,
) -> None:
    """Answer PROMPT with MODEL."""
    checkpoint = Checkpoint(model)
    ids = _generate.prompt_ids(checkpoint.tokenizer, prompt, raw)
    loaded = _load_to_generate(checkpoint, device, dtype, backend, adapter)
    torch.manual_seed(seed)
    _generate.answer(loaded, checkpoint.tokenizer, ids, max_new_tokens, temperature, graphs)


def _load_to_generate(checkpoint: Checkpoint, device: str, dtype: str, backend: str, adapter: str | None) -> Any:
    config = checkpoint.quantization or {}
    if dtype == backend == "auto" and choose_device(device).type == "cpu" and method_of(config) in INTEGER_METHODS:
        dtype = "bfloat16"  # the one type for which torch has a fast integer kernel
    return load_checkpoint(checkpoint, device, dtype, backend, adapter)


@app.command("bench")
def bench_command(
    model: Model,
    prompt_tokens: Annotated[int, Option(min=1)] = 512,
    new_tokens: Annotated[int, Option(min=1)] = 128,
    device: Device = "auto",
    dtype: Dtype = "auto",
    backend: Backend = "auto",
    graphs: Graphs = True,
    adapter: Adapter = None,
    as_json: Json = False,
) -> None:
    """Measure how fast MODEL reads a prompt and answers on this machine, and its memory."""
    loaded = _load_to_generate(Checkpoint(model), device, dtype, backend, adapter)
    _bench.show(_bench.measure(loaded, prompt_tokens, new_tokens, graphs, adapter), as_json)


@app.command("eval")
def eval_command(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Folders or Hub ids.", show_default=False)],
    reference: Annotated[str, Option(help="The original model.", show_default=False)],
    text: Annotated[Path, Option(help="Text, JSON, JSON Lines, CSV or safetensors.", show_default=False)],
    rows: Annotated[int | None, Option(help="By default 16.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens per row. By default 512.")] = None,
    device: Device = "auto",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    backend: Backend = "auto",
    adapter: Annotated[str | None, Option(help="A PEFT LoRA to apply to each MODEL, and not to the reference.")] = None,
    as_json: Json = False,
    report: Annotated[Path | None, Option(help="Also write this HTML page, with charts.")] = None,
) -> None:
    """Measure how far each MODEL's predictions are from the original's."""
    page = report and _page.checked_path(report)
    results = _eval.evaluate(models, reference, text, rows, seq_len, device, dtype, backend, bool(page), adapter)
    _eval.show(results, as_json)
    if page:
        _page.write(page, results, reference, text)


@app.command("inspect")
def inspect_command(model: Model, device: Device = "auto", as_json: Json = False) -> None:
    """Show each layer's format, its true bits per weight, and the backend that would run it."""
    description = describe(Checkpoint(model), choose_device(device))
    if as_json:
        print_json(description)
        return
    table = [["layer", "size", "format", "bits per weight", "in memory", "backend"]]
    for layer in description["layers"]:
        form = "{format} {bits:g} {codebook}" if layer["codebook"] else "{format}"
        form = "{format} {bits}, group {group_size}" if "group_size" in layer else form
        held = f"{layer['bits_per_weight'] * layer['memory_bytes'] / layer['bytes']:.2f}"
        columns = [
            "{name}",
            "{in_features} -> {out_features}",
            form,
            "{bits_per_weight:.2f}",
            held,
            "{backend} ({reason})",
        ]
        table.append([column.format(**layer) for column in columns])
    print_table(table)
    print(
        f"{description['quantized_layers']} quantized layers; {description['bits_per_weight']:.2f} bits per weight; "
        f"{description['bytes'] / 1e6:.1f} MB in all."
    )


@app.command("operators")
def operators_command(
    model: Model,
    dtype: Annotated[str, Option(help="auto, bfloat16 or float16.")] = "auto",
    device: Annotated[str, Option(help="The GPU to check and tune on.")] = "auto",
    arch: Annotated[
        list[int] | None, Option(help="Use no GPU, and build for this one, such as 90. Repeatable.")
    ] = None,
    tune: Annotated[bool, Option(help="Time several schedules for each number of rows.")] = True,
    force: Annotated[bool, Option("--force", help="Also make those that are at hand.")] = False,
) -> None:
    """Generate the BitBLAS operators for every shape of MODEL."""
    _operators.make(Checkpoint(model), dtype, device, arch or [], tune, force)


@app.command("doctor")
def doctor_command() -> None:
    """Show what is installed, what runs here, and what to install."""
    print_table(_doctor.findings())


def main() -> None:
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
    try:
        app(prog_name="quant")
    except (QuantError, OSError) as error:
        sys.exit(f"Error: {printable(error)}")
    except (MemoryError, RuntimeError) as error:
        # torch has an exception type for a GPU's memory, and only a message for the CPU's.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        sys.exit(f"Error: out of memory ({first_line(error)}). Try a lower --max-memory, or another --device.")
