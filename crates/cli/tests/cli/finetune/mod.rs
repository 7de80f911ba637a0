//! `burnring finetune` on a tiny model, which it pre-trains itself. `cargo xtask compare-finetune` has the real ones.

#![cfg(feature = "finetune")]

mod folder;
mod hub;

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Running, finish, wait_until};
use folder::{Folder, chats};

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64]) {
    let is_close = actual.len() == expected.len()
        && actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-3);
    assert!(is_close, "{actual:?} is not {expected:?}");
}

#[test]
fn every_plan_trains_as_one_process_does() {
    let (folder, flags) =
        (Folder::pretrained(), "--model @base --data @chats.jsonl --steps 3 --batch 6 --lr 0.01");
    let expected = folder.train("alone", flags);
    assert!(expected[2] < expected[0], "{expected:?}");
    for plan in ["ddp", "zero", "fsdp", "fsdp,recompute", "tensor", "pipeline", "ring"] {
        assert_close(&folder.train(plan, &format!("{flags} --parallel {plan} -n 3")), &expected);
    }
}

#[test]
fn replicas_that_train_apart_write_the_model_that_they_end_with() {
    let (folder, data) = (Folder::pretrained(), "--data @chats.jsonl --batch 6 --lr 0.01");
    let tuned =
        folder.train("apart", &format!("--model @base {data} --steps 3 --sync-every 2 -n 3"));
    let together = folder.train("together", &format!("--model @base {data} --steps 3"));
    assert_close(&tuned[..1], &together[..1]);
    assert!(
        tuned[2] < tuned[0] && (tuned[2] - together[2]).abs() > 1e-3,
        "{tuned:?}, {together:?}"
    );
    assert_close(&folder.train("again", &format!("--model @apart {data} --steps 0")), &tuned[3..]);
    folder.assert_refused(
        &format!("--model @base {data} --sync-every 2 --parallel fsdp --out @one -n 3"),
        "several replicas",
    );
}

#[test]
fn a_merged_adapter_is_the_model_that_was_trained_under_any_plan() {
    let folder = Folder::pretrained();
    for plan in ["fsdp,recompute", "tensor", "pipeline"] {
        let flags = format!(
            "--model @base --data @chats.jsonl --steps 3 --lr 0.03 --lora 2 --parallel {plan} -n 3"
        );
        let tuned = folder.train(plan, &flags);
        assert!(
            tuned[2] < tuned[0] && folder.path(plan).join("adapter_model.safetensors").exists(),
            "{tuned:?}"
        );

        assert_close(&folder.train(plan, &format!("{flags} --merge")), &tuned);
        assert!(folder.path(plan).join("adapter/adapter_model.safetensors").exists());
        folder.assert_refused(&format!("{flags} --out @{plan}"), "Add --merge");
        let loaded = folder.train(
            &format!("{plan}-again"),
            &format!("--model @{plan} --data @chats.jsonl --steps 0"),
        );
        assert_close(&loaded, &tuned[3..]);
    }
}

#[test]
fn adapters_learn_as_in_one_process() {
    let (folder, flags) =
        (Folder::pretrained(), "--model @base --data @chats.jsonl --batch 3 --lr 0.03 --lora 2");
    // The first step of each is that of one process, so that all have the same random factors.
    let train = |plan: &str, ranks| {
        folder.train(plan, &format!("{flags} --steps 1"));
        folder.train(plan, &format!("{flags} --steps 4 --parallel {plan} -n {ranks}"))
    };
    let expected = train("ddp", 1);
    ["fsdp", "tensor", "pipeline"]
        .into_iter()
        .for_each(|plan| assert_close(&train(plan, 3), &expected));
}

#[test]
fn weights_are_written_unrounded_unless_a_type_is_asked_for_and_a_false_tie_is_refused() {
    let (folder, data) = (Folder::new(), "--data @chats.jsonl --steps 1");
    let mut config = folder.json("model/config.json");
    config["tie_word_embeddings"] = false.into();
    folder.put("model/config.json", config);
    folder.train("base", &format!("--model @model {data} --from-scratch --dtype bf16"));
    folder.train("tuned", &format!("--model @base {data}"));
    for (name, types, in_config) in
        [("base", [true, false], "bfloat16"), ("tuned", [false, true], "float32")]
    {
        let weights = fs::read(folder.path(&format!("{name}/model.safetensors"))).unwrap();
        let header = String::from_utf8_lossy(&weights);
        assert_eq!(["\"BF16\"", "\"F32\""].map(|it| header.contains(it)), types);
        assert!(folder.json(&format!("{name}/config.json")).to_string().contains(in_config));
    }

    let mut config = folder.json("base/config.json");
    config["tie_word_embeddings"] = true.into();
    folder.put("base/config.json", config);
    folder.assert_refused(
        &format!("--model @base {data} --out @tied -n 3"),
        "`lm_head.weight` is not the embedding",
    );
}

#[test]
fn the_padding_token_changes_gradients_and_not_the_first_loss() {
    let (folder, flags) =
        (Folder::pretrained(), "--model @base --data @chats.jsonl --steps 2 --lr 0.1");
    let (padded, mut config) = (folder.train("padded", flags), folder.json("base/config.json"));
    config["pad_token_id"] = Value::Null;
    folder.put("base/config.json", config);
    let plain = folder.train("plain", flags);
    assert!(padded[0] == plain[0] && (padded[1] - plain[1]).abs() > 1e-4, "{padded:?}, {plain:?}");
}

#[test]
fn a_run_that_diverges_writes_no_model() {
    let folder = Folder::pretrained();
    folder.assert_refused(
        "--model @base --data @chats.jsonl --steps 3 --lr 1e20 --out @out -n 3",
        "steps were skipped",
    );
    assert!(!folder.path("out/model.safetensors").exists());
}

#[test]
fn a_killed_run_ends_with_the_same_weights_and_no_other_run_takes_its_folder() {
    let (folder, flags) = (
        Folder::pretrained(),
        "--model @base --data @chats.jsonl --steps 20 --batch 3 --save-every 4 -n 3",
    );
    folder.train("whole", flags);
    let running = Running::start(&mut folder.command(&format!("{flags} --out @killed")));
    wait_until("there is a checkpoint", || {
        folder.path("killed/checkpoints/step-00000004/manifest.json").exists()
    });
    running.signal(Signal::KILL);
    assert_eq!(running.finish().code, None);

    let again = finish(&mut folder.command(&format!("{flags} --out @killed"))).success();
    let is_midway =
        again.stderr.contains("resuming after step") && !again.stderr.contains("after step 20");
    assert!(is_midway, "{}", again.stderr);
    let [whole, killed] = ["whole", "killed"]
        .map(|out| fs::read(folder.path(out).join("model.safetensors")).unwrap());
    assert!(whole == killed);

    for (other, name) in [("--lr 0.1", "--lr"), ("--seed 1 --dry-run", "--seed")] {
        folder.assert_refused(
            &format!("{flags} --out @killed {other}"),
            &format!("holds a run with another {name}"),
        );
    }
    folder.assert_refused(
        &format!("{} --out @killed", flags.replace("20", "8")),
        "has taken 20 steps",
    );
    folder.put("chats.jsonl", chats().join("\n").replace('é', "語"));
    folder.assert_refused(&format!("{flags} --out @killed"), "holds a run with other data");
    fs::create_dir(folder.path("model/checkpoints")).unwrap();
    folder.assert_refused(&format!("{flags} --out @model"), "holds a model already");
}

#[test]
fn the_loss_counts_the_answers_and_what_ends_them() {
    let folder = Folder::new();
    let turns =
        [("system", "a"), ("user", "b"), ("assistant", "é 語"), ("user", "é"), ("assistant", "c")];
    folder.put("one.jsonl", json!({ "messages": turns.map(|(role, content)| json!({ "role": role, "content": content })) }));
    let example = &serde_json::from_str::<Value>(&folder.tokens("--data @one.jsonl")).unwrap()[0];

    assert_eq!(example["tokens"], json!([2, 5, 1, 3, 6, 1, 4, 10, 11, 1, 3, 10, 1, 4, 7, 1]));
    assert_eq!(
        Vec::from_iter((0..16).filter(|&at| example["counted"][at] == true)),
        [7, 8, 9, 14, 15]
    );
}

#[test]
fn a_llama_tokenizer_has_a_space_after_special_tokens_only_if_it_is_legacy() {
    let folder = Folder::new();
    let mut tokenizer = folder.json("model/tokenizer.json");
    tokenizer["normalizer"] = json!({ "type": "Prepend", "prepend": "▁" });
    tokenizer["model"] =
        json!({ "type": "BPE", "vocab": { "▁": 0, "<end>": 1, "a": 2 }, "merges": [] });
    folder.put("model/tokenizer.json", tokenizer);
    folder.put("text.txt", "a<end>a");
    for (legacy, expected) in [(false, "[0,2,1,2]"), (true, "[0,2,1,0,2]")] {
        folder.put(
            "model/tokenizer_config.json",
            json!({ "tokenizer_class": "LlamaTokenizer", "legacy": legacy }),
        );
        assert!(folder.tokens("--data @text.txt").contains(expected));
    }
}

#[test]
fn files_as_people_save_them_give_the_same_tokens() {
    let folder = Folder::new();
    let expected = folder.tokens("--data @chats.jsonl --seq-len 20");
    folder.put("windows.jsonl", format!("\u{feff}{}\r\n", chats().join("\r\n\r\n")));
    folder.put("array.json", format!("[\n{}\n]", chats().join(",\n")));
    folder.put("chats.txt", chats().join("\n"));
    let indented = |chat: &String| format!("{:#}\n", chat.parse::<Value>().unwrap());
    folder.put("indented.json", String::from_iter(chats().iter().map(indented)));
    for name in ["windows.jsonl", "array.json", "chats.txt", "indented.json"] {
        assert_eq!(folder.tokens(&format!("--data @{name} --seq-len 20")), expected, "{name}");
    }
    folder.put(
        "run.toml",
        format!(
            "\u{feff}data = {:?}\r\nseq_len = 20\r\nlora = true\r\n",
            folder.path("chats.jsonl")
        ),
    );
    assert_eq!(folder.tokens("--config @run.toml"), expected);
    assert_ne!(folder.tokens("--config @run.toml --seq-len 30"), expected);
}

#[test]
fn bad_input_is_named_once_and_before_training() {
    let folder = Folder::new();
    folder.put("bad.jsonl", format!("{}\n\n{{\"messages\": 3}}", chats()[0]));
    folder.put("cut.jsonl", format!("{0}\n{{\"text\": \"a\"\n{0}", chats()[0]));
    folder.put("wrapped.json", format!("{:#}", json!({ "data": [{ "text": "a" }] })));
    folder.put("run.toml", "step = 3");
    for (flags, expected) in [
        ("--data @bad.jsonl", "bad.jsonl, line 3: it needs a list of `messages`"),
        ("--data @cut.jsonl", "cut.jsonl, line 2: expected `,` or `}`"),
        ("--data @wrapped.json", "its members are [\"data\"]"),
        ("--data @chats.jsonl --from-scratch --save-logits @run.toml/logits", "cannot write"),
        ("--data @chats.jsonl --config @run.toml", "unknown field `step`"),
        ("--data @chats.jsonl --seq-len 33", "the model takes at most 32"),
        ("--data @chats.jsonl", "add --from-scratch"),
    ] {
        folder.assert_refused(&format!("--model @model --out @out -n 3 {flags}"), expected);
    }
    assert!(!folder.path("out").exists());
}
