//! Downloads a model into the cache that Hugging Face's own libraries use.
//!
//! `hf-hub` knows that cache, but its client does not serve. That of 0.5 has no timeouts, and without OpenSSL trusts only
//! the certificates built into it, which fails behind a company's proxy. That of 1.0 brings Tokio and a client for Xet.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use burnring::checkpoint::Pretrained;
use hf_hub::{Cache, CacheRepo};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

/// All files of a model but its weights. Only the first two are needed.
pub(crate) const DESCRIPTIONS: [&str; 6] = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
];

/// How long the server may be silent.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// The folder that `model` is, or else that of its files from the hub, of which the missing ones are fetched.
pub(crate) fn folder_of(model: &str, with_weights: bool) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    ensure!(
        model.split('/').count() == 2 && model.split('/').all(is_plain_name),
        "--model {model:?} is neither a folder nor a name such as HuggingFaceTB/SmolLM2-135M-Instruct"
    );
    let cache = variable("HF_HUB_CACHE").map_or_else(Cache::from_env, |it| Cache::new(it.into()));
    let (hub, repo) = (Hub::new(), cache.model(model.to_owned()));
    let cached = repo.get(DESCRIPTIONS[0]).and_then(|config| Some(config.parent()?.to_owned()));
    match (hub.list(model), cached) {
        (Ok(listing), _) => hub.complete(model, &listing, &repo, with_weights),
        (Err(error), Some(folder)) => {
            check_cached(&folder, with_weights)
                .map_err(|lack| anyhow!("{error:#}. The cached copy is not whole: {lack}"))?;
            eprintln!("warning: {error:#}. The cached copy is used");
            Ok(folder)
        }
        (Err(error), None) => Err(error),
    }
}

/// A download may have been cut, or another program may have fetched only some files.
fn check_cached(folder: &Path, with_weights: bool) -> Result<()> {
    // Without the third there would be no chat template, and so other tokens.
    for name in &DESCRIPTIONS[..3] {
        ensure!(folder.join(name).exists(), "{} has no {name}", folder.display());
    }
    if with_weights {
        let index = folder.join("model.safetensors.index.json");
        Pretrained::open(if index.exists() { index } else { folder.join("model.safetensors") })?;
    }
    Ok(())
}

struct Hub {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Hub {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, which downloads can do without"
    )]
    fn new() -> Self {
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(RootCerts::PlatformVerifier);
        let (config, limit) = (Agent::config_builder().tls_config(tls.build()), Some(PATIENCE));
        let agent = config
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(limit)
            .timeout_connect(limit)
            .timeout_per_read(limit)
            .build()
            .into();
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let token = variable("HF_TOKEN").or_else(|| Cache::from_env().token());
        Self { agent, endpoint: endpoint.trim_end_matches('/').to_owned(), token }
    }

    fn list(&self, model: &str) -> Result<Listing> {
        let body = self.get(&format!("api/models/{model}"))?;
        let listing: Listing = serde_json::from_reader(io::BufReader::new(body.into_reader()))
            .with_context(|| format!("{} does not list the files of {model}", self.endpoint))?;
        ensure!(is_plain_name(&listing.sha), "{} names no commit of {model}", self.endpoint);
        Ok(listing)
    }

    fn complete(
        &self,
        model: &str,
        Listing { sha, siblings }: &Listing,
        repo: &CacheRepo,
        with_weights: bool,
    ) -> Result<PathBuf> {
        let folder = repo.pointer_path(sha);
        let is_weights = |name: &str| {
            name.starts_with("model")
                && name.trim_end_matches(".index.json").ends_with(".safetensors")
        };
        let names =
            siblings.iter().map(|it| it.rfilename.as_str()).filter(|name| is_plain_name(name));
        let wanted =
            names.filter(|name| DESCRIPTIONS.contains(name) || (with_weights && is_weights(name)));
        for name in wanted.filter(|name| !folder.join(name).exists()) {
            self.download(&format!("{model}/resolve/{sha}/{name}"), &folder, name)
                .with_context(|| format!("cannot download {name} to {}", folder.display()))?;
        }
        // Offline, the reference must lead to a whole model.
        if with_weights || repo.get(DESCRIPTIONS[0]).is_none() {
            repo.create_ref(sha)?;
        }
        Ok(folder)
    }

    /// The file gets its name only when it is whole.
    fn download(&self, url: &str, folder: &Path, name: &str) -> Result<()> {
        fs::create_dir_all(folder)?;
        // Another job, or another host with the same disk, may be at it too.
        let lock = File::create(folder.join(".lock"))?;
        lock.lock()?;
        if folder.join(name).exists() {
            return Ok(());
        }
        let (body, draft) = (self.get(url)?, folder.join(".incomplete"));
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}  {eta} left")?;
        let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar.with_style(style).with_message(name.to_owned());
        if bar.is_hidden() {
            eprintln!("downloading {name}");
        }
        let mut file = File::create(&draft)?;
        io::copy(&mut bar.wrap_read(body.into_reader()), &mut file)?;
        bar.finish_and_clear();
        file.sync_all()?;
        Ok(fs::rename(draft, folder.join(name))?)
    }

    fn get(&self, path: &str) -> Result<Body> {
        let url = format!("{}/{path}", self.endpoint);
        let authorized = |request: ureq::RequestBuilder<_>, token| {
            request.header("Authorization", format!("Bearer {token}"))
        };
        match self.token.iter().fold(self.agent.get(&url), authorized).call() {
            Ok(response) => Ok(response.into_body()),
            Err(ureq::Error::StatusCode(code @ (401 | 403 | 404))) => Err(anyhow!(
                "{url} answers {code}. Check the name. For a gated or private model, accept its terms and set HF_TOKEN"
            )),
            Err(error) => Err(error).context(format!("cannot reach {url}")),
        }
    }
}

/// Such a name stays within its folder, and needs no escaping in a URL.
fn is_plain_name(name: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The JSON in the file `name` of a model's folder, or null if it has no such file.
pub(crate) fn read_json(folder: &Path, name: &str) -> Result<serde_json::Value> {
    let path = folder.join(name);
    let read =
        || Ok(serde_json::from_str(fs::read_to_string(&path)?.trim_start_matches('\u{feff}'))?);
    let value: Result<_> = if path.exists() { read() } else { Ok(serde_json::Value::Null) };
    value.with_context(|| format!("cannot read {}", path.display()))
}
