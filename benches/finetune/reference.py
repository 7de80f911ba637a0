"""What `transformers` makes of the data and the steps of `burnring finetune`."""

import importlib
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# By name, since the lints run without it.
transformers = importlib.import_module("transformers")

IGNORED = -100

# The lists of `tokens`, and of whether each is `counted`.
Example = dict[str, list[int]]


def load(model: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def read_sequences(path: Path) -> list[list[Example]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def tokenized(tokenizer: Any, messages: list[dict[str, str]]) -> Example:
    """An answer starts after the prompt for it, and ends with the token that ends a turn."""

    def ids(count: int, is_prompt: bool) -> list[int]:
        applied = tokenizer.apply_chat_template(messages[:count], add_generation_prompt=is_prompt)
        return list(applied["input_ids"])

    tokens = ids(len(messages), False)
    counted = [0] * len(tokens)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(ids(turn, True))
            end = tokens.index(tokenizer.eos_token_id, start) + 1
            counted[start:end] = [1] * (end - start)
    return {"tokens": tokens, "counted": counted}


def summed_loss(model: Any, examples: list[Example], counted_tokens: int) -> Tensor:
    """Runs `examples` as one sequence, in which positions that start anew keep them apart."""
    tokens = torch.tensor([[token for it in examples for token in it["tokens"]]])
    counted = torch.tensor([[bool(flag) for it in examples for flag in it["counted"]]])
    positions = torch.tensor([[at for it in examples for at in range(len(it["tokens"]))]])
    loss: Tensor = model(
        input_ids=tokens.to(model.device),
        position_ids=positions.to(model.device),
        labels=tokens.where(counted, IGNORED).to(model.device),
        num_items_in_batch=counted_tokens,
        use_cache=False,
    ).loss
    return loss


def count(examples: list[Example]) -> int:
    return sum(sum(it["counted"]) for it in examples)


def update(model: Any, optimizer: torch.optim.AdamW, peak: float, step: int, steps: int) -> None:
    warm_up = math.ceil(0.03 * steps)
    fall = max(step - warm_up, 0) / max(steps - warm_up, 1)
    share = min(step / warm_up, 1) * (0.55 + 0.45 * math.cos(math.pi * fall))
    optimizer.param_groups[0]["lr"] = peak * share
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def losses(model: Any, examples: list[Example], peak: float, steps: int) -> list[float]:
    """Each step has all `examples`, and each of those runs alone, to check the packing too."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    means = []
    for step in range(1, steps + 1):
        loss = torch.stack([summed_loss(model, [it], count(examples)) for it in examples]).sum()
        torch.autograd.backward(loss)
        update(model, optimizer, peak, step, steps)
        means.append(loss.item())
    return means
