"""Repeats the run of `cargo xtask compare-autocast` in PyTorch, and compares the two."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The largest relative error of rounding to bf16, and what f32 may add up to in 20 steps.
BF16_ROUNDING = 2.0**-8
F32_TOLERANCE = 1e-4


def logits(weights: dict[str, Tensor], size: dict[str, int], inputs: Tensor) -> Tensor:
    def linear(name: str, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    def norm(name: str, hidden: Tensor) -> Tensor:
        gamma, beta = weights[f"{name}.gamma"], weights[f"{name}.beta"]
        return functional.layer_norm(hidden, gamma.shape, gamma, beta)

    hidden = functional.embedding(inputs, weights["embedding.weight"])
    for layer in (f"blocks.{index}" for index in range(size["layers"])):
        normed = norm(f"{layer}.norms.0", hidden)
        query, key, value = (
            torch.unflatten(linear(f"{layer}.attention.{name}", normed), 2, (size["heads"], -1))
            for name in ("query", "key", "value")
        )
        context = functional.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), is_causal=True
        )
        hidden = hidden + linear(f"{layer}.attention.output", context.transpose(1, 2).flatten(2))
        features = functional.gelu(linear(f"{layer}.up", norm(f"{layer}.norms.1", hidden)))
        hidden = hidden + linear(f"{layer}.down", features)
    return linear("head.1", norm("head.0", hidden))


def train(run: dict[str, Any], is_mixed: bool) -> Tensor:
    """The loss and the gradient norm of each step."""
    weights = {
        name: torch.tensor(weight["values"]).reshape(weight["shape"]).requires_grad_()
        for name, weight in run["weights"].items()
    }
    optimizer = torch.optim.AdamW(weights.values(), **run["adamw"])
    history = []
    for batch in run["batches"]:
        inputs, targets = torch.unflatten(torch.tensor(batch), 1, (-1, run["tokens"]))
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            output = logits(weights, run["size"], inputs)
            loss = functional.cross_entropy(output.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), float("inf"))
        optimizer.step()
        history.append([loss.item(), norm.item()])
    return torch.tensor(history, dtype=torch.float64)


def main() -> int:
    run = json.loads(Path(sys.argv[1]).read_text())
    ours = {name: torch.tensor(run[name], dtype=torch.float64) for name in ("f32", "bf16")}
    exact, mixed = train(run, is_mixed=False), train(run, is_mixed=True)
    print(
        f"PyTorch {torch.__version__}: the loss goes from {exact[0, 0]:.3f} to {exact[-1, 0]:.3f}"
    )
    print(f"| Largest relative gap in {len(exact)} steps | Loss | Gradient norm |\n|---|---|---|")

    def gap(label: str, own: Tensor, other: Tensor) -> float:
        loss, norm = (own / other - 1).abs().amax(dim=0).tolist()
        print(f"| {label} | {loss:.1e} | {norm:.1e} |")
        return float(max(loss, norm))

    in_f32 = gap("burnring from PyTorch, in f32", ours["f32"], exact)
    in_bf16 = gap("burnring in bf16 from PyTorch's autocast", ours["bf16"], mixed)
    gap("PyTorch's autocast from its f32", mixed, exact)
    gap("burnring's bf16 from its f32", ours["bf16"], ours["f32"])
    if in_f32 <= F32_TOLERANCE and in_bf16 <= BF16_ROUNDING:
        return 0
    print(f"they may differ by {F32_TOLERANCE} in f32 and {BF16_ROUNDING:.4f} in bf16")
    return 1


if __name__ == "__main__":
    sys.exit(main())
