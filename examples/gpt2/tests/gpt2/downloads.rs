//! Downloads from a hub on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::support::{Job, workplace};

const FLAGS: &str = "--model some/tiny --parallel pipeline --tokens 1";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    CutWeights,
    CutWeightsOfNoStatedLength,
}

/// Serves `some/tiny` from the folder `model`, behind a redirect as the real hub does.
#[derive(Clone)]
struct Hub {
    url: String,
    fault: Arc<Mutex<Fault>>,
    served: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn start(folder: &Path) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let hub = Self { url, fault: Arc::new(Mutex::new(Fault::None)), served: Arc::default() };
        let (server, model) = (hub.clone(), folder.join("model"));
        std::thread::spawn(move || {
            listener
                .incoming()
                .take(100)
                .for_each(|client| server.answer(&client.unwrap(), &model));
        });
        hub
    }

    fn answer(&self, mut client: &TcpStream, model: &Path) {
        let lines = BufReader::new(client).lines().map(Result::unwrap);
        let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let path = request[0].split(' ').nth(1).unwrap();
        let (head, body) = if let Some(name) = path.strip_prefix("/some/tiny/resolve/main/") {
            (format!("302 Found\r\nLocation: /files/{name}\r\nContent-Length: 0"), Vec::new())
        } else if let Some(name) = path.strip_prefix("/files/") {
            self.served.lock().unwrap().push(name.to_owned());
            self.file(&model.join(name))
        } else {
            ("404 Not Found\r\nContent-Length: 0".to_owned(), Vec::new())
        };
        write!(client, "HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").unwrap();
        client.write_all(&body).unwrap();
    }

    fn file(&self, path: &Path) -> (String, Vec<u8>) {
        let (mut body, fault) = (fs::read(path).unwrap(), *self.fault.lock().unwrap());
        let head = match fault {
            Fault::CutWeightsOfNoStatedLength => "200 OK".to_owned(),
            _ => format!("200 OK\r\nContent-Length: {}", body.len()),
        };
        if fault != Fault::None && path.ends_with("model.safetensors") {
            body.pop();
        }
        (head, body)
    }

    fn take_served(&self) -> Vec<String> {
        std::mem::take(&mut self.served.lock().unwrap())
    }
}

#[test]
fn jobs_that_start_at_once_download_each_file_once() {
    let folder = workplace("");
    let hub = Hub::start(folder.path());
    let start = |ranks| Job::start(folder.path(), ranks, FLAGS, &hub.url);

    [2, 1, 1].map(start).into_iter().for_each(Job::succeeds);
    assert_eq!(hub.take_served(), ["config.json", "tokenizer.json", "model.safetensors"]);
    start(1).succeeds();
    assert!(hub.take_served().is_empty());
}

#[test]
fn a_download_that_is_cut_is_an_error_and_is_not_kept() {
    let folder = workplace("");
    let hub = Hub::start(folder.path());
    let start = |fault| {
        *hub.fault.lock().unwrap() = fault;
        Job::start(folder.path(), 2, FLAGS, &hub.url)
    };

    start(Fault::CutWeights).fails("cannot download http://127.0.0.1");
    start(Fault::CutWeightsOfNoStatedLength).fails("model.safetensors: what came is incomplete");
    hub.take_served();
    // This is what a killed process leaves.
    fs::write(folder.path().join("cache/some/tiny/partial"), vec![1; 100_000]).unwrap();
    start(Fault::None).succeeds();
    assert_eq!(hub.take_served(), ["model.safetensors"]);
}

#[test]
fn a_name_that_the_hub_lacks_or_that_is_none_is_refused() {
    let folder = workplace("");
    let hub = Hub::start(folder.path());
    let start = |name: &str| Job::start(folder.path(), 1, &format!("--model {name}"), &hub.url);

    start("some/other").fails("404");
    start("../absent").fails("neither a folder nor a name");
}
