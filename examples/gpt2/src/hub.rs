//! Downloads a model from Hugging Face into a cache folder.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::Metadata;
use serde::de::IgnoredAny;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// How long the server may be silent.
const PATIENCE: Duration = Duration::from_secs(300);

/// A model on the hub, and its place in the cache.
pub(crate) struct Download {
    url: String,
    pub(crate) folder: PathBuf,
}

impl Download {
    pub(crate) fn of(name: &str, cache: Option<&Path>) -> Result<Self> {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        let is_word =
            |word: &str| !word.is_empty() && !word.starts_with('.') && word.chars().all(is_allowed);
        ensure!(
            name.split('/').count() <= 2 && name.split('/').all(is_word),
            "--model {name:?} is neither a folder nor a name such as distilbert/distilgpt2"
        );
        let cache = cache.map(Path::to_owned).or_else(usual_cache);
        let cache = cache.context("there is no home folder for the download: pass --cache")?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let url = format!("{}/{name}/resolve/main", endpoint.trim_end_matches('/'));
        Ok(Self { url, folder: cache.join(name) })
    }

    /// Fetches the files that the cache lacks. One gets its name only when it is whole.
    pub(crate) fn complete(&self) -> Result<()> {
        let missing = || FILES.into_iter().filter(|name| !self.folder.join(name).exists());
        if missing().next().is_none() {
            return Ok(());
        }
        // Another job, or another host with the same disk, may be at it too.
        let _lock = self.lock().with_context(|| format!("cannot write to {:?}", self.folder))?;
        let agent = agent();
        for name in missing() {
            let (url, partial) = (format!("{}/{name}", self.url), self.folder.join("partial"));
            eprintln!("downloading {url} to {}", self.folder.display());
            let fetched = fetch(&agent, &url, &partial)
                .and_then(|()| check(name, &partial).context("what came is incomplete or damaged"))
                .and_then(|()| Ok(fs::rename(&partial, self.folder.join(name))?));
            fs::remove_file(&partial).ok();
            fetched.with_context(|| format!("cannot download {url}"))?;
        }
        Ok(())
    }

    /// The system lifts the lock however its holder ends.
    fn lock(&self) -> io::Result<File> {
        fs::create_dir_all(&self.folder)?;
        let file = File::create(self.folder.join("lock"))?;
        file.lock().map(|()| file)
    }
}

fn usual_cache() -> Option<PathBuf> {
    let caches = variable("XDG_CACHE_HOME").map(PathBuf::from);
    Some(caches.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("burnring/models"))
}

fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, which public files can do without"
)]
fn agent() -> Agent {
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .root_certs(RootCerts::PlatformVerifier);
    let limit = Some(PATIENCE);
    let config = Agent::config_builder().tls_config(tls.build());
    config.timeout_resolve(limit).timeout_connect(limit).timeout_per_read(limit).build().into()
}

fn fetch(agent: &Agent, url: &str, path: &Path) -> Result<()> {
    let mut body = agent.get(url).call()?.into_body().into_reader();
    let mut file = File::create(path)?;
    io::copy(&mut body, &mut file)?;
    Ok(file.sync_all()?)
}

/// A body that was cut looks whole if the server gave no length, and so does a proxy's error page.
fn check(name: &str, path: &Path) -> Result<()> {
    let mut file = BufReader::new(File::open(path)?);
    if name.ends_with(".json") {
        return Ok(serde_json::from_reader::<_, IgnoredAny>(file).map(drop)?);
    }
    let mut header_len = [0; 8];
    file.read_exact(&mut header_len)?;
    let header: Metadata =
        serde_json::from_reader(file.by_ref().take(u64::from_le_bytes(header_len)))?;
    let found = file
        .get_ref()
        .metadata()?
        .len()
        .saturating_sub(u64::from_le_bytes(header_len).saturating_add(8));
    let expected = header.data_len() as u64;
    ensure!(found == expected, "it has {found} bytes of weights, and should have {expected}");
    Ok(())
}
