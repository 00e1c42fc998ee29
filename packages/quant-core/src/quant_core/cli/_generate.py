"""Answers one prompt, printing the text as it comes."""

import functools
from typing import Any

import jinja2
import torch
from transformers import TextStreamer

from .._errors import QuantError, first_line
from ..models import _internals
from ..models._whole import context_length, growing_attention
from ..runtime._decoding import Decoder
from ._output import printable


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def prompt_ids(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    if not prompt.strip():
        raise QuantError("the prompt is empty")
    if prompt.encode(errors="replace").decode() != prompt:
        raise QuantError("the prompt is not valid UTF-8")
    chat = bool(tokenizer.chat_template) and not raw
    if chat:
        turns = [{"role": "user", "content": prompt}]
        try:
            prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise QuantError(f"the model's chat template fails ({first_line(error)}); --raw leaves it out") from error
    ids: list[int] = tokenizer(prompt, add_special_tokens=not chat, verbose=False)["input_ids"]
    return ids


def answer(
    model: Any, tokenizer: Any, ids: list[int], max_new_tokens: int, temperature: float, graphs: bool = True
) -> None:
    if context := context_length(model.config):
        if len(ids) >= context:
            raise QuantError(f"the prompt has {len(ids)} tokens, and the model's context is {context}")
        max_new_tokens = min(max_new_tokens, context - len(ids))
    if max(ids) >= (size := model.get_input_embeddings().num_embeddings):
        raise QuantError(f"the tokenizer gives the id {max(ids)}, but the model's vocabulary has {size} tokens")
    inputs = torch.tensor([ids], device=model.device)
    printer = _Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    way: dict[str, Any] = {"streamer": printer}
    if _internals.can_fix_cache(model):
        way |= {
            "custom_generate": functools.partial(_decode, printer, Decoder(model, len(ids) + max_new_tokens, graphs))
        }
    with growing_attention():
        model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_new_tokens,
            pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id or 0,
            **way,
            **({"do_sample": True, "temperature": temperature} if temperature > 1e-5 else {"do_sample": False}),
        )


def _decode(
    printer: _Printer,
    decoder: Decoder,
    self: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> None:
    """`generate`'s inner loop. It has prepared the model's own penalties, filters and stop tokens."""

    def choose(ids: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores = logits_processor(ids, logits)
        token = scores.softmax(-1).multinomial(1)[:, 0] if generation_config.do_sample else scores.argmax(-1)
        return token, stopping_criteria(torch.cat([ids, token[None]], 1), scores)

    for token in decoder.tokens(input_ids, choose):
        printer.put(torch.tensor([token]))
    printer.end()
