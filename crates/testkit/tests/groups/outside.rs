//! Transports and backends with only the required methods, and ones that the suite must refuse.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice};
use std::sync::{Arc, Condvar, LazyLock, Mutex, OnceLock};
use std::time::Duration;

use burnring_core::{
    Backend, Bootstrap, Call, CommError, CommResult, ErrorKind, Link, Rank, ReduceOp, Reduction,
    Transport,
};
use burnring_group::{BackendType, register_backend, register_transport};
use burnring_testkit::Ranks;
use burnring_testkit::conformance::{check_backend, check_transport};

/// Finds the value that all threads of one job know by `secret`.
fn shared<T: Default>(table: &Mutex<HashMap<[u8; 32], Arc<T>>>, secret: [u8; 32]) -> Arc<T> {
    table.lock().unwrap().entry(secret).or_default().clone()
}

type Pipe = Mutex<VecDeque<u8>>;

/// Reaches only ranks of the other parity, never reports an end, and cuts bytes at odd places.
struct Pipes(Arc<dyn Bootstrap>);

struct PipeLink {
    outgoing: Arc<Pipe>,
    incoming: Arc<Pipe>,
    shown: Vec<u8>,
}

impl Transport for Pipes {
    fn reaches(&self, peer: Rank) -> bool {
        (peer + self.0.rank()) % 2 == 1
    }

    fn connect(&mut self, peers: &[Rank]) -> CommResult<HashMap<Rank, Box<dyn Link>>> {
        static PIPES: LazyLock<Mutex<HashMap<[u8; 32], Arc<Pipe>>>> = LazyLock::new(Mutex::default);
        let (rank, store) = (self.0.rank(), self.0.store());
        store.set(&format!("address of {rank}"), format!("pipe {rank}"))?;
        let mut links = HashMap::new();
        for &peer in peers {
            let address = store.get_from(peer, &format!("address of {peer}"))?;
            let address = String::from_utf8(address).unwrap();
            let outgoing = shared(&PIPES, self.0.secret(&format!("pipe {rank} to {address}")));
            let incoming = shared(&PIPES, self.0.secret(&format!("{address} to pipe {rank}")));
            links.insert(peer, Box::new(PipeLink { outgoing, incoming, shown: Vec::new() }) as _);
        }
        Ok(links)
    }
}

impl Link for PipeLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut pipe = self.outgoing.lock().unwrap();
        let count = parts[0].len().min(100_003 - pipe.len());
        pipe.extend(&parts[0][..count]);
        if count == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(count) }
    }

    fn peek(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        if self.shown.is_empty() {
            self.shown = std::mem::take(&mut *self.incoming.lock().unwrap()).into();
        }
        if self.shown.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(&self.shown) }
    }

    fn consume(&mut self, count: usize) {
        self.shown.drain(..count);
    }
}

#[test]
fn a_transport_of_three_methods_gets_every_collective() {
    register_transport("Pipes", |bootstrap| Ok(Box::new(Pipes(bootstrap)))).unwrap();
    check_transport("pipes");

    let ranks = Ranks::new(3).configure(|_, settings| settings.transport("PIPES"));
    let routes =
        ranks.on_threads(|group| [1, 2].map(|peer| group.transport_to(peer).map(str::to_owned)));
    assert_eq!(routes[0][0].as_deref(), Some("pipes"));
    assert!(matches!(routes[0][1].as_deref(), Some("shm" | "tcp")));
}

/// Has only the required methods, and does not notice by itself that a rank has gone.
struct Mailboxes {
    bootstrap: Arc<dyn Bootstrap>,
    office: Arc<Office>,
    aborted: Mutex<Option<CommError>>,
}

type Letters = VecDeque<Vec<u8>>;

#[derive(Default)]
struct Office {
    boxes: Mutex<HashMap<(Rank, Rank), Letters>>,
    news: Condvar,
}

impl Mailboxes {
    fn open(bootstrap: Arc<dyn Bootstrap>) -> CommResult<Box<dyn Backend>> {
        static OFFICES: LazyLock<Mutex<HashMap<[u8; 32], Arc<Office>>>> =
            LazyLock::new(Mutex::default);
        let office = shared(&OFFICES, bootstrap.secret("office"));
        Ok(Box::new(Self { bootstrap, office, aborted: Mutex::default() }))
    }
}

/// A length at which rank 1's library fails before it sends anything.
const CURSED_LEN: usize = 1313;

impl Backend for Mailboxes {
    fn rank(&self) -> Rank {
        self.bootstrap.rank()
    }

    fn world_size(&self) -> usize {
        self.bootstrap.world_size()
    }

    fn abort(&self, cause: &CommError) {
        *self.aborted.lock().unwrap() = Some(cause.clone());
        let _boxes = self.office.boxes.lock().unwrap();
        self.office.news.notify_all();
    }

    fn all_reduce(&self, call: &Call, data: &mut [u8], reduction: Reduction) -> CommResult<()> {
        if (self.rank(), data.len()) == (1, CURSED_LEN) {
            return Err(CommError::new(ErrorKind::Backend, "the mail van broke down"));
        }
        let mut all = vec![vec![0; data.len()]; self.world_size()];
        self.all_gather(
            call,
            data,
            &mut all.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(),
        )?;
        data.copy_from_slice(&all[0]);
        all[1..].iter().for_each(|other| reduction.apply(data, other));
        Ok(())
    }

    fn all_to_all(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> CommResult<()> {
        let patience = call.timeout.unwrap_or(Duration::MAX);
        let mut boxes = self.office.boxes.lock().unwrap();
        for (to, input) in inputs.iter().enumerate() {
            boxes.entry((self.rank(), to)).or_default().push_back(input.to_vec());
        }
        self.office.news.notify_all();
        for (from, output) in outputs.iter_mut().enumerate() {
            let letter = loop {
                self.aborted.lock().unwrap().clone().map_or(Ok(()), Err)?;
                if let Some(letter) = boxes.entry((from, self.rank())).or_default().pop_front() {
                    break letter;
                }
                let waited;
                (boxes, waited) = self.office.news.wait_timeout(boxes, patience).unwrap();
                if waited.timed_out() {
                    return Err(CommError::new(ErrorKind::Timeout, "no letter came"));
                }
            };
            output.copy_from_slice(&letter);
        }
        Ok(())
    }
}

#[test]
fn a_backend_of_two_collectives_gets_the_rest() {
    register_backend("mailboxes", Mailboxes::open).unwrap();
    check_backend("mailboxes");
}

#[test]
fn a_backend_that_fails_on_one_rank_is_aborted_on_the_others() {
    register_backend("mailboxes", Mailboxes::open).unwrap();
    Ranks::new(3).configure(|_, settings| settings.backend("mailboxes")).on_threads(|group| {
        assert_eq!(
            (group.backend_type(), group.backend_name()),
            (BackendType::Custom, "mailboxes")
        );
        let spare = group.duplicate().unwrap();

        let error = group.all_reduce(vec![0_u8; CURSED_LEN], ReduceOp::Sum).unwrap_err();

        assert!(error.to_string().contains("failed on rank 1: the mail van broke down"), "{error}");
        spare.barrier().unwrap();
    });
}

/// Never finishes a call, and has no deadline.
struct Stuck {
    group: Arc<dyn Bootstrap>,
    heeds_abort: bool,
    aborted: OnceLock<CommError>,
}

impl Stuck {
    fn check(name: &str, heeds_abort: bool) {
        let open =
            move |group| Ok(Box::new(Self { group, heeds_abort, aborted: OnceLock::new() }) as _);
        register_backend(name, open).unwrap();
        check_backend(name);
    }
}

impl Backend for Stuck {
    fn rank(&self) -> Rank {
        self.group.rank()
    }

    fn world_size(&self) -> usize {
        self.group.world_size()
    }

    fn abort(&self, cause: &CommError) {
        if self.heeds_abort {
            self.aborted.get_or_init(|| cause.clone());
        }
    }

    fn all_reduce(&self, call: &Call, _: &mut [u8], _: Reduction) -> CommResult<()> {
        self.all_to_all(call, &[], &mut [])
    }

    fn all_to_all(&self, _: &Call, _: &[&[u8]], _: &mut [&mut [u8]]) -> CommResult<()> {
        Err(self.aborted.wait().clone())
    }
}

#[test]
#[should_panic(expected = "when the backend is aborted must fail, but did not return")]
fn a_backend_that_ignores_an_abort_does_not_pass() {
    Stuck::check("deaf", false);
}

#[test]
#[should_panic(expected = "past its timeout must fail, but did not return")]
fn a_backend_with_no_deadline_does_not_pass() {
    Stuck::check("patient", true);
}

#[test]
#[should_panic(expected = "connecting rank 0 over the broken transport: no cable")]
fn an_error_from_connecting_names_the_transport() {
    struct Broken;

    impl Transport for Broken {
        fn connect(&mut self, _: &[Rank]) -> CommResult<HashMap<Rank, Box<dyn Link>>> {
            Err(CommError::new(ErrorKind::Startup, "no cable"))
        }
    }

    register_transport("broken", |_| Ok(Box::new(Broken))).unwrap();
    check_transport("broken");
}

#[test]
#[should_panic(expected = "nothing of it was checked")]
fn a_transport_that_connects_nobody_does_not_pass() {
    struct Nowhere;

    impl Transport for Nowhere {
        fn reaches(&self, _: Rank) -> bool {
            false
        }

        fn connect(&mut self, _: &[Rank]) -> CommResult<HashMap<Rank, Box<dyn Link>>> {
            Ok(HashMap::new())
        }
    }

    register_transport("nowhere", |_| Ok(Box::new(Nowhere))).unwrap();
    check_transport("nowhere");
}
