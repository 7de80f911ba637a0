"""Compares a record of the gpt2 example with the `transformers` library on the same model.

cargo xtask example gpt2 --parallel tensor,pipeline --record target/gpt2.safetensors
python examples/gpt2/compare.py target/gpt2.safetensors
"""

import argparse
import importlib
import sys

import torch

TOLERANCE = 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(description="Compares logits with those of transformers.")
    parser.add_argument("record", help="the file that --record wrote")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="as the example had it")
    flags = parser.parse_args()

    # Imported by name, so that the linters run where only PyTorch is installed.
    safetensors = importlib.import_module("safetensors.torch")
    transformers = importlib.import_module("transformers")
    record: dict[str, torch.Tensor] = safetensors.load_file(flags.record)
    modes = [mode for mode in ("tensor", "pipeline") if f"{mode}.logits" in record]
    if not modes:
        parser.error("the record has neither a tensor-parallel nor a pipeline-parallel run")
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)

    differences: list[float] = []
    for mode in modes:
        tokens = record[f"{mode}.tokens"].long()
        with torch.no_grad():
            expected: torch.Tensor = model.eval()(tokens[None, :-1]).logits[0]
        logits = record[f"{mode}.logits"].reshape(expected.shape)
        differences.append((logits - expected).abs().max().item())
        print(f"{mode}: {len(logits)} positions, logits differ by up to {differences[-1]:.1e}")
    return 0 if all(difference <= TOLERANCE for difference in differences) else 1


if __name__ == "__main__":
    sys.exit(main())
