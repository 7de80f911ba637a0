//! A model to run, and running it.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use burnring::TensorData;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, json};
use tempfile::TempDir;

pub(crate) const WORDS: usize = 23;
const POSITIONS: usize = 9;
const WIDTH: usize = 10;
const LAYERS: usize = 4;

/// A folder with a GPT-2 in `model`, whose weights' names start with `prefix`, and a `text` for it.
pub(crate) fn workplace(prefix: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    let config = json!({
        "model_type": "gpt2", "vocab_size": WORDS, "n_positions": POSITIONS, "n_embd": WIDTH,
        "n_layer": LAYERS, "n_head": 5, "n_inner": null, "layer_norm_epsilon": 1e-5,
    });
    let words = Map::from_iter((0..WORDS).map(|word| (format!("w{word}"), json!(word))));
    let tokenizer = json!({
        "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "vocab": words, "unk_token": "w0" },
    });
    fs::create_dir(folder.path().join("model")).unwrap();
    write("model/config.json", config.to_string().as_bytes());
    write("model/tokenizer.json", tokenizer.to_string().as_bytes());
    write("model/model.safetensors", &weights(prefix));
    write("text", String::from_iter((0..17).map(|at| format!("w{} ", at * 5 % WORDS))).as_bytes());
    folder
}

fn weights(prefix: &str) -> Vec<u8> {
    let mut shapes = vec![
        ("wte.weight".to_owned(), vec![WORDS, WIDTH]),
        ("wpe.weight".to_owned(), vec![POSITIONS, WIDTH]),
    ];
    let mut layer = |name: String, shape: &[usize]| {
        shapes.push((format!("{name}.weight"), shape.to_vec()));
        shapes.push((format!("{name}.bias"), shape[shape.len() - 1..].to_vec()));
    };
    layer("ln_f".to_owned(), &[WIDTH]);
    for block in 0..LAYERS {
        layer(format!("h.{block}.ln_1"), &[WIDTH]);
        layer(format!("h.{block}.attn.c_attn"), &[WIDTH, 3 * WIDTH]);
        layer(format!("h.{block}.attn.c_proj"), &[WIDTH, WIDTH]);
        layer(format!("h.{block}.ln_2"), &[WIDTH]);
        layer(format!("h.{block}.mlp.c_fc"), &[WIDTH, 4 * WIDTH]);
        layer(format!("h.{block}.mlp.c_proj"), &[4 * WIDTH, WIDTH]);
    }
    let mut values = (0..).map(|at: u32| f64::from(at).powi(2).sin() as f32 / 2.0);
    let tensors = Vec::from_iter(shapes.into_iter().map(|(name, shape)| {
        let values = Vec::from_iter(values.by_ref().take(shape.iter().product()));
        (format!("{prefix}{name}"), TensorData::new(values, shape))
    }));
    let views = tensors.iter().map(|(name, data)| {
        (name, TensorView::new(Dtype::F32, data.shape().to_vec(), data.as_bytes()).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

pub(crate) struct Job(Vec<Child>);

impl Job {
    /// `hub` is where it would download from.
    pub(crate) fn start(folder: &Path, ranks: usize, flags: &str, hub: &str) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let start = |rank: usize| {
            Command::new(env!("CARGO_BIN_EXE_burnring-gpt2"))
                .args(["--prompt", "w3 w22 w11", "--cache", "cache"])
                .args(flags.split_whitespace())
                .current_dir(folder)
                .envs(
                    [("RANK", rank), ("WORLD_SIZE", ranks)].map(|(name, n)| (name, n.to_string())),
                )
                .envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port.to_string())])
                .envs([("HF_ENDPOINT", hub), ("NO_PROXY", "*"), ("no_proxy", "*")])
                .envs([("BURNRING_TRACE_DIR", "off"), ("BURN_DEVICE", "flex")])
                .stdout(Stdio::null())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        };
        Self((0..ranks).map(start).collect())
    }

    /// On the model in the folder, with a hub that is no address.
    pub(crate) fn local(folder: &Path, ranks: usize, flags: &str) -> Self {
        Self::start(folder, ranks, &format!("--model model {flags}"), "none:")
    }

    #[track_caller]
    pub(crate) fn succeeds(self) {
        self.ends_with(0, "");
    }

    /// Checks that every rank gives the error.
    #[track_caller]
    pub(crate) fn fails(self, expected: &str) {
        self.ends_with(1, expected);
    }

    #[track_caller]
    fn ends_with(self, code: i32, expected: &str) {
        let ranks = Vec::from_iter(self.0.into_iter().map(|rank| rank.wait_with_output().unwrap()));
        for rank in &ranks {
            let said = String::from_utf8_lossy(&rank.stderr);
            assert!(rank.status.code() == Some(code) && said.contains(expected), "{ranks:#?}");
        }
    }
}
