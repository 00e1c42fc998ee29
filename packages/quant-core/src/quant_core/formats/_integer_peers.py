"""Writes integer configs that vLLM, GPTQModel and compressed-tensors accept, and says what vLLM will not."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .._errors import some
from ._integer_layouts import AWQ, COMPRESSED, Layout

SIDE_FILE = "quantize_config.json"
_FUSED = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
_SETTINGS = ("bits", "group_size", "sym", "desc_act")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+")


def vllm_name(name: str) -> str:
    """vLLM runs q/k/v, gate/up and a layer's experts as one module each, and matches rules against that."""
    if expert := _EXPERT.fullmatch(name):
        return expert[1]
    parent, _, last = name.rpartition(".")
    return f"{parent}.{_FUSED[last]}" if last in _FUSED else name


def _split_modules(layouts: Mapping[str, Layout | None]) -> list[str]:
    """vLLM's modules whose parts differ."""
    parts = defaultdict(set)
    for name, layout in layouts.items():
        parts[vllm_name(name)].add(layout)
    return [name for name, own in parts.items() if len(own) > 1]


def _patterns(layouts: Mapping[str, Layout | None], default: Layout) -> dict[Layout | None, list[str]]:
    """For each other layout, patterns that match its layers under their own names and vLLM's."""
    split = set(_split_modules(layouts))
    blocks: dict[tuple[Layout | None, str, str], dict[str, None]] = defaultdict(dict)
    for name, layout in layouts.items():
        if layout == default:
            continue
        whole = vllm_name(name) not in split
        experts = whole and vllm_name(name).endswith(".experts")
        for spelling in [vllm_name(name)] if experts else {name: 0, vllm_name(name) if whole else name: 0}:
            head, number, tail = [*re.split(r"(?<=\.)(\d+)(?=\.)", spelling, maxsplit=1), "", ""][:3]
            blocks[layout, re.escape(head), re.escape(tail) + (r"(\.|$)" if experts else "$")][number] = None
    patterns = defaultdict(list)
    for (layout, head, tail), numbers in blocks.items():
        patterns[layout].append(rf"(.*\.)?{head}{'' if '' in numbers else '(' + '|'.join(numbers) + ')'}{tail}")
    return patterns


def dynamic_rules(layouts: Mapping[str, Layout | None], default: Layout, keys: Sequence[str]) -> dict[str, Any]:
    """GPTQModel's rules for the layers that differ from the default. None is for one that stays plain."""
    patterns = _patterns(layouts, default)
    return {f"-:{text}": {} for text in patterns[None]} | {
        f"+:{text}": {key: getattr(own, key) for key in keys}
        for own, texts in patterns.items()
        if own
        for text in texts
    }


def integer_config(
    layouts: Mapping[str, Layout], plain: Collection[str], head: str | None, preferred: Layout | None = None
) -> dict[str, Any]:
    """`plain` are the other linears, and `head` the output layer. Rules state what differs from `preferred`."""
    counts = Counter(layout for name, layout in layouts.items() if name != head) or Counter(layouts.values())
    default = preferred if preferred and preferred in counts else counts.most_common(1)[0][0]
    skipped = [name for name in plain if name != head]
    if default.name == COMPRESSED:
        patterns = _patterns({**dict.fromkeys(skipped), **layouts}, default)
        targets = {default: ["Linear", *([head] if head and layouts.get(head) == default else [])]}
        targets |= {own: [f"re:{text}" for text in texts] for own, texts in patterns.items() if own}
        return _compressed_config(
            targets, [*(name for name in plain if name == head), *(f"re:{text}" for text in patterns[None])]
        )
    config: dict[str, Any] = {"bits": default.bits, "group_size": default.group_size, "lm_head": head in layouts}
    if default.name == AWQ:
        return config | {
            "quant_method": AWQ,
            "version": "gemm",
            "zero_point": True,
            "modules_to_not_convert": skipped or None,
        }
    dynamic = dynamic_rules({**dict.fromkeys(skipped), **layouts}, default, _SETTINGS)
    return config | {
        "sym": default.sym,
        "desc_act": default.desc_act,
        "quant_method": "gptq",
        "format": default.name,
        "checkpoint_format": default.name,
        "pack_dtype": str(default.word).removeprefix("torch."),
        **({"dynamic": dynamic} if dynamic else {}),
    }


def _compressed_config(targets: Mapping[Layout, list[str]], ignore: list[str]) -> dict[str, Any]:
    groups = {
        f"group_{number}": {
            "format": "pack-quantized",
            "targets": names,
            "weights": {
                "num_bits": layout.bits,
                "type": "int",
                "symmetric": layout.sym,
                "dynamic": False,
                **(
                    {"strategy": "channel"}
                    if layout.group_size == -1
                    else {"strategy": "group", "group_size": layout.group_size}
                ),
            },
        }
        for number, (layout, names) in enumerate(targets.items())
    }
    return {
        "quant_method": COMPRESSED,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore,
    }


def peer_limits(layers: Mapping[str, tuple[Layout, int, int]], plain: Collection[str]) -> list[str]:
    """What keeps other programs from loading GPTQ layers of these layouts and `(in, out)`."""
    notes = []
    layouts = {name: layout for name, (layout, _, _) in layers.items()}
    ordered = [name for name, layout in layouts.items() if layout.desc_act]
    if ordered:
        notes.append(f"vLLM cannot load groups in activation order ({some(ordered, 1)}). Use static groups for it.")
    if other := [name for name, layout in layouts.items() if not layout.sym or layout.bits not in (4, 8)]:
        short = any(inputs % max(layout.group_size, 1) for layout, inputs, _ in layers.values())
        advice = "" if ordered or short else f" For it, run: quant export MODEL OUT --format {COMPRESSED}"
        advice += f" (or {AWQ})" if advice and {layout.bits for layout in layouts.values()} == {4} else ""
        notes.append(f"vLLM loads GPTQ only with symmetric 4 or 8 bits, unlike {some(other, 1)}.{advice}")
    if split := _split_modules({**dict.fromkeys(plain), **layouts}):
        notes.append(f"vLLM needs the same settings for all parts of a fused layer ({some(split, 1)}).")
    return notes + size_limits({name: (inputs, outputs) for name, (_, inputs, outputs) in layers.items()})


def size_limits(sizes: Mapping[str, tuple[int, int]]) -> list[str]:
    """For GPTQ or AWQ layers of these `(in, out)`."""
    ragged = [name for name, (inputs, outputs) in sizes.items() if inputs % 32 or outputs % 32]
    return [f"vLLM and GPTQModel may refuse sizes that are not multiples of 32 ({some(ragged, 1)})."] if ragged else []
