use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{burnring, finish};

const WORDS: [&str; 12] =
    ["?", "<end>", "system", "user", "assistant", "a", "b", "c", "d", "e", "é", "語"];

/// A folder with a model's description in `model`, and conversations in `chats.jsonl`.
pub(super) struct Folder(TempDir);

impl Folder {
    pub(super) fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let config = json!({
            "model_type": "qwen3", "vocab_size": WORDS.len(), "hidden_size": 12, "intermediate_size": 16, "head_dim": 4,
            "num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 32,
            "tie_word_embeddings": true, "initializer_range": 0.3, "pad_token_id": 1,
        });
        let end = json!({
            "id": 1, "content": "<end>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        });
        let tokenizer = json!({
            "added_tokens": [end],
            "pre_tokenizer": { "type": "WhitespaceSplit" },
            "model": { "type": "WordLevel", "unk_token": "?", "vocab": Value::from_iter(WORDS.into_iter().zip(0..)) },
        });
        let template = "{% for it in messages %}{{ it.role }} {{ it.content }} <end> {% endfor %}\
                        {{ 'assistant' if add_generation_prompt }}";
        fs::create_dir(folder.path("model")).unwrap();
        folder.put("model/config.json", config);
        folder.put("model/tokenizer.json", tokenizer);
        folder.put(
            "model/tokenizer_config.json",
            json!({ "eos_token": "<end>", "chat_template": template }),
        );
        folder.put("chats.jsonl", chats().join("\n"));
        folder
    }

    /// With weights in `base`.
    pub(super) fn pretrained() -> Self {
        let folder = Self::new();
        folder.train(
            "base",
            "--model @model --data @chats.jsonl --from-scratch --steps 2 --parallel fsdp -n 3",
        );
        folder
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(super) fn put(&self, name: &str, text: impl ToString) {
        fs::write(self.path(name), text.to_string()).unwrap();
    }

    pub(super) fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// `@name` among the `flags` is a path in the folder.
    pub(super) fn command(&self, flags: &str) -> Command {
        let mut command = burnring("finetune --device cpu --sample 2");
        let word = |word: &str| word.strip_prefix('@').map_or(word.into(), |name| self.path(name));
        command.args(flags.split(' ').map(word));
        command
    }

    /// Returns the losses, the held-out loss and the tuned model's logits.
    pub(super) fn train(&self, out: &str, flags: &str) -> Vec<f64> {
        finish(&mut self.command(&format!("{flags} --out @{out} --save-logits @logits.json")))
            .success();
        let (record, logits) =
            (self.json(&format!("{out}/training.json")), self.json("logits.json"));
        let [losses, logits] =
            [&record["losses"], &logits["logits"]].map(|it| it.as_array().unwrap());
        losses
            .iter()
            .chain([&record["held_out_loss"]])
            .chain(logits)
            .map(|it| it.as_f64().unwrap())
            .collect()
    }

    pub(super) fn tokens(&self, flags: &str) -> String {
        finish(
            &mut self.command(&format!("--model @model --dry-run --save-tokens @tokens {flags}")),
        )
        .success();
        fs::read_to_string(self.path("tokens")).unwrap()
    }

    #[track_caller]
    pub(super) fn assert_refused(&self, flags: &str, expected: &str) {
        let finished = finish(&mut self.command(flags));
        assert_eq!(
            (finished.code, finished.stderr.matches(expected).count()),
            (Some(1), 1),
            "{}",
            finished.stderr
        );
    }
}

pub(super) fn chats() -> Vec<String> {
    let words = |seed: usize| {
        Vec::from_iter((0..=seed % 4).map(|at| WORDS[5 + (seed + at * at) % 7])).join(" ")
    };
    let chat = |at| json!({ "messages": [{ "role": "user", "content": words(at) }, { "role": "assistant", "content": words(3 * at + 1) }] });
    (0..60).map(|at| chat(at).to_string()).collect()
}
