//! Downloads from a hub on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::folder::Folder;
use crate::support::{Running, finish};

const FILES: [&str; 4] =
    ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];

/// Serves `some/tiny`, behind a redirect as the real hub does.
#[derive(Default)]
struct Hub {
    url: String,
    model: PathBuf,
    cuts_weights: AtomicBool,
    is_down: AtomicBool,
    served: Mutex<Vec<String>>,
}

impl Hub {
    fn start(folder: &Folder) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let hub = Arc::new(Self { url, model: folder.path("base"), ..Self::default() });
        let server = hub.clone();
        std::thread::spawn(move || {
            listener.incoming().take(100).for_each(|client| server.answer(&client.unwrap()))
        });
        hub
    }

    fn answer(&self, mut client: &TcpStream) {
        let lines = BufReader::new(client).lines().map(Result::unwrap);
        let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let path = request[0].split(' ').nth(1).unwrap();
        let (status, body) = if self.is_down.load(Ordering::Relaxed) {
            ("503 Unavailable".to_owned(), Vec::new())
        } else if path == "/api/models/some/tiny" {
            let listing = json!({ "sha": "c0ffee", "siblings": FILES.map(|name| json!({ "rfilename": name })) });
            ("200 OK".to_owned(), listing.to_string().into())
        } else if let Some(name) = path.strip_prefix("/some/tiny/resolve/c0ffee/") {
            (format!("302 Found\r\nLocation: /files/{name}"), Vec::new())
        } else if let Some(name) = path.strip_prefix("/files/") {
            self.served.lock().unwrap().push(name.to_owned());
            ("200 OK".to_owned(), fs::read(self.model.join(name)).unwrap())
        } else {
            ("404 Not Found".to_owned(), Vec::new())
        };
        write!(
            client,
            "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        )
        .unwrap();
        let is_cut =
            path == "/files/model.safetensors" && self.cuts_weights.load(Ordering::Relaxed);
        client.write_all(&body[..body.len() - usize::from(is_cut)]).unwrap();
    }

    fn command(&self, folder: &Folder, flags: &str) -> Command {
        let mut command = folder.command(&format!("--data @chats.jsonl --steps 0 {flags}"));
        command.env("HF_ENDPOINT", &self.url).env("HF_HOME", folder.path("cache"));
        command
    }

    fn take_served(&self) -> Vec<String> {
        std::mem::take(&mut self.served.lock().unwrap())
    }
}

#[test]
fn jobs_that_start_at_once_download_each_file_once_and_then_need_no_hub() {
    let folder = Folder::pretrained();
    let hub = Hub::start(&folder);
    let start = |ranks| {
        Running::start(
            &mut hub.command(&folder, &format!("--model some/tiny --out @{ranks} -n {ranks}")),
        )
    };

    [3, 1].map(start).into_iter().for_each(|job| drop(job.finish().success()));
    assert_eq!(hub.take_served(), FILES);
    hub.is_down.store(true, Ordering::Relaxed);
    assert!(start(2).finish().success().stderr.contains("The cached copy is used"));
}

#[test]
fn a_cut_download_or_a_wrong_name_is_an_error_and_nothing_of_it_is_kept() {
    let folder = Folder::pretrained();
    let hub = Hub::start(&folder);
    let run = |name| finish(&mut hub.command(&folder, &format!("--model {name} --out @out -n 3")));

    hub.cuts_weights.store(true, Ordering::Relaxed);
    for (name, expected) in [
        ("some/tiny", "cannot download model.safetensors"),
        ("some/other", "404"),
        ("../absent", "neither a folder nor a name"),
    ] {
        let finished = run(name);
        assert!(
            finished.code == Some(1) && finished.stderr.contains(expected),
            "{}",
            finished.stderr
        );
    }
    hub.is_down.store(true, Ordering::Relaxed);
    let offline = run("some/tiny").stderr;
    assert!(offline.contains("not whole") && offline.contains("model.safetensors"), "{offline}");

    hub.is_down.store(false, Ordering::Relaxed);
    hub.cuts_weights.store(false, Ordering::Relaxed);
    hub.take_served();
    run("some/tiny").success();
    assert_eq!(hub.take_served(), ["model.safetensors"]);
}
