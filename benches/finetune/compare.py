"""`cargo xtask compare-finetune`: `burnring finetune` against `transformers` and `peft`."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from reference import Example, load, losses, read_sequences, tokenized, transformers

peft = importlib.import_module("peft")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 10
CHATS = [
    [("system", "Answer in French."), ("user", "Good day!"), ("assistant", "Bonjour, ça va ?")],
    [("user", "2 + 2?"), ("assistant", "4"), ("user", "In Japanese?"), ("assistant", "四です 🙂")],
]
TINY = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}
STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
ARCHITECTURES: list[tuple[str, dict[str, Any]]] = [
    ("llama", {"rope_parameters": LLAMA_3}),
    ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
    ("mistral", {"sliding_window": 7}),
    ("qwen2", {"rope_parameters": {"rope_type": "yarn", **STRETCHED}}),
    ("qwen3", {"tie_word_embeddings": True, "pad_token_id": 2}),
]


@dataclass
class Comparison:
    burnring: str
    folder: Path
    data: Path
    misses: list[str] = field(default_factory=list)

    def check(self, subject: str, gap: float, limit: float) -> None:
        print(f"{subject:<60}{gap:10.1e}, at most {limit:.0e}", flush=True)
        if not gap <= limit:
            self.misses.append(subject)

    def command(self, model: str | Path, flags: str) -> tuple[list[str], Path]:
        out = Path(tempfile.mkdtemp(dir=self.folder))
        words = ["--model", model, "--data", self.data, "--out", out]
        words += ["--save-tokens", out / "tokens", "--save-logits", out / "logits"]
        flags = f"--device cpu --held-out 0 --sample 0 --dtype f32 {flags}"
        return [self.burnring, "finetune", *map(str, words), *flags.split()], out

    def finetune(self, model: str | Path, flags: str) -> Path:
        command, out = self.command(model, flags)
        run(command)
        return out

    def write_data(self, records: list[Any]) -> None:
        lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        self.data.write_text("".join(lines), encoding="utf-8")

    def write_chats(self) -> list[Example]:
        chats = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]
        self.write_data([{"messages": chat} for chat in chats])
        return [tokenized(transformers.AutoTokenizer.from_pretrained(MODEL), it) for it in chats]

    def check_logits(self, subject: str, model: Any, out: Path) -> None:
        ours = json.loads((out / "logits").read_text())
        with torch.no_grad():
            theirs = model(torch.tensor([ours["tokens"]])).logits[0, -1]
        self.check(subject, (theirs - torch.tensor(ours["logits"])).abs().max().item(), 1e-3)

    def check_model(self, name: str, model: str | Path, rate: float, plans: list[str]) -> None:
        examples = self.write_chats()
        self.check_logits(f"{name}: logits", load(model), self.finetune(model, "--steps 0"))
        expected = torch.tensor(losses(load(model), examples, rate, STEPS))
        for plan in plans:
            out = self.finetune(model, f"--steps {STEPS} --lr {rate} --batch 2 {plan}")
            ours = torch.tensor(json.loads((out / "training.json").read_text())["losses"])
            self.check(f"{name}, {plan}: losses", (ours / expected - 1).abs().max().item(), 1e-3)
            self.check_logits(f"{name}, {plan}: exported logits", load(out), out)

    def tokens(self) -> None:
        expected = self.write_chats()
        table = importlib.import_module("pyarrow.json").read_json(self.data)
        for name in ["data.jsonl", "snappy.parquet", "gzip.parquet", "zstd.parquet"]:
            path = self.folder / name
            if path.suffix == ".parquet":
                importlib.import_module("pyarrow.parquet").write_table(
                    table, path, compression=path.stem
                )
            sequences = read_sequences(
                replace(self, data=path).finetune(MODEL, "--dry-run") / "tokens"
            )
            ours = [example for sequence in sequences for example in sequence]
            self.check(f"{name}: other ids or masks", sum(it not in ours for it in expected), 0)

    def smollm(self) -> None:
        plans = ["-n 1", "--parallel fsdp -n 2", "--parallel tensor -n 3"]
        self.check_model("SmolLM2", MODEL, 2e-5, plans)

    def lora(self) -> None:
        self.write_chats()
        flags = "--lora 8 --batch 1 --steps 3 --lr 1e-3 --parallel tensor -n 3"
        out = self.finetune(MODEL, flags)
        self.check_logits("adapter in peft", peft.PeftModel.from_pretrained(load(MODEL), out), out)
        out = self.finetune(MODEL, f"{flags} --merge")
        self.check_logits("merged adapter", load(out), out)

    def architectures(self) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        for index, (family, settings) in enumerate(ARCHITECTURES):
            torch.manual_seed(index)
            settings = {"vocab_size": len(tokenizer), **TINY, **settings}
            config = transformers.AutoConfig.for_model(family, **settings)
            model = transformers.AutoModelForCausalLM.from_config(config)
            # Norms start as ones and biases as zeros, which would hide a mix-up.
            for vector in (it for it in model.parameters() if it.dim() == 1):
                vector.data += 0.2 * torch.randn_like(vector)
            folder = self.folder / f"{family}-{index}"
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            self.check_model(folder.name, folder, 1e-3, ["--parallel tensor -n 3"])

    def speed(self) -> None:
        self.race(recomputes=False)

    def recomputation(self) -> None:
        self.race(recomputes=True)

    def race(self, recomputes: bool) -> None:
        """Two ranks take steps on one sequence of 512 tokens each."""
        self.write_data([{"text": " ".join(["word"] * 512)}] * 2)
        plan = f"fsdp,recompute={json.dumps(recomputes)}"
        flags = f"--steps 4 --batch 2 --seq-len 512 --parallel {plan} -n 2"
        command, out = self.command(MODEL, flags)
        launch = [self.burnring, "run", "-n", "2", "--", sys.executable]
        words = [Path(__file__).with_name("fsdp.py"), MODEL, out / "tokens", out / "peer"]
        peer = [*launch, *map(str, words), "--steps", "4", *["--recompute"] * recomputes]
        for name, side, folder in [("burnring", command, out), ("PyTorch", peer, out / "peer")]:
            peak = run(side)
            seconds = json.loads((folder / "training.json").read_text())["step_seconds"]
            speed = 1024 / statistics.median(seconds[1:])
            print(f"{plan:<22}{name:<10}{speed:6.1f} tokens per second{peak:6} MiB", flush=True)


def run(command: list[str]) -> int:
    """Returns the peak of memory of the largest process, in MiB."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")
        return usage.ru_maxrss // 1024


def main(burnring: str, parts: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(burnring, Path(folder), Path(folder, "data.jsonl"))
        for part in parts:
            getattr(comparison, part)()
    if comparison.misses:
        sys.exit(f"beyond the limit: {'; '.join(comparison.misses)}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
