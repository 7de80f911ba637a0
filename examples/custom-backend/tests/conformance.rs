//! burnring's suites on each part, and what the suites cannot know of a card.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};

use burnring::extend::device_memory_for;
use burnring::router::Router;
use burnring::router::burn::backend::ops::FloatTensorOps;
use burnring::testkit::card::{SimulatedCard, SimulatedTensor};
use burnring::testkit::{Ranks, conformance, runners};
use burnring::{DType, ProcessGroup, ReduceOp, TensorData};
use custom_backend::{Array, Inline, Slot, open_card, register};
use socket2::{Domain, Socket, Type};

/// Tensors stay on their cards whichever transport carries the rounds.
#[test]
fn the_simulated_card_conforms() {
    SimulatedCard::ranks(3).on_threads(|group| {
        let card = SimulatedCard::new();
        let (upload, download) = (|data| card.upload(data), |it: SimulatedTensor| it.download());
        conformance::check_card(&group, &[DType::F32], upload, download);
    });
}

#[test]
fn the_transport_conforms() {
    register().unwrap();
    conformance::check_transport("unix");
}

#[test]
fn the_backend_conforms() {
    register().unwrap();
    conformance::check_backend("fabric");
}

#[test]
fn the_device_memory_conforms_under_each_backend_on_processes() {
    register().unwrap();
    for backend in ["native", "fabric"] {
        let ranks = Ranks::new(3).configure(move |_, it| it.transport("unix").backend(backend));
        ranks.on_processes(|group| {
            conformance::check_group(&group);

            let card = open_card();
            let upload = |data| card.upload(&data);
            let download = |array: Array| array.download().unwrap();
            let dtypes = [DType::F32, DType::F16, DType::I64];
            conformance::check_device_memory(&group, &card, &dtypes, upload, download);
        });
    }
}

#[test]
fn the_channel_conforms() {
    let options = runners::Options::new().without_all_reduce();
    runners::check::<Inline>(&[Slot(0), Slot(1), Slot(2)], &options);
}

#[test]
fn the_channel_is_a_burn_backend_whose_errors_name_the_slot() {
    // The suite counts the tensors of its own slots, so these are others.
    let (here, there) = (Slot(10), Slot(11));
    let x = Router::<Inline>::float_from_data(TensorData::from([1.0_f32, 2.0]), &here);
    let failed = Router::<Inline>::float_to_device(x.clone().fail("bad kernel"), &there);
    let doubled = Router::<Inline>::float_add(x.clone(), x);

    assert_eq!(doubled.into_data(), Ok(TensorData::from([2.0_f32, 4.0])));
    let error = Router::<Inline>::float_exp(failed).into_data().unwrap_err();
    assert_eq!(error.to_string(), "bad kernel (in fail, on slot 10, 1 operation skipped since)");
}

#[test]
fn an_unplugged_card_fails_the_call_on_every_rank_and_spares_the_group() {
    register().unwrap();
    let test = |group: ProcessGroup| {
        let card = open_card();
        let array = card.upload(&TensorData::from([1.0_f32]));
        let packed = device_memory_for(&card).unwrap().pack(vec![Box::new(array)]).unwrap();
        if group.rank() == 1 {
            card.unplug();
        }

        let error = group.all_reduce_packed(packed, ReduceOp::Sum).map(drop).unwrap_err();

        let cause = error.tensor_error().unwrap();
        assert_eq!((cause.root_cause(), cause.rank()), ("the card was unplugged", Some(1)));
        assert_eq!(group.all_reduce(vec![1_u8], ReduceOp::Sum), Ok(vec![3]));
    };
    Ranks::new(3).configure(|_, settings| settings.backend("fabric")).on_threads(test);
}

#[test]
fn the_environment_chooses_by_name_and_only_the_fabric_leaves_arrays_on_the_card() {
    for (backend, downloaded) in [("fabric", 0), ("native", 8)] {
        let (_reservation, port) = reserve_port();
        let start = |rank: usize| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_custom-backend"));
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", "3");
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
            command.env("BURNRING_TRANSPORT", "unix").env("BURNRING_BACKEND", backend);
            command.stdout(Stdio::piped()).spawn().unwrap()
        };
        for output in [0, 1, 2].map(start).map(|rank| rank.wait_with_output().unwrap()) {
            let route = format!("backend {backend}, transport unix, {downloaded} bytes downloaded");
            assert_eq!(String::from_utf8_lossy(&output.stdout), route + "\nsum [3.0, 3.0]\n");
            assert!(output.status.success());
        }
    }
}

/// On Linux a socket that does not listen keeps its port from other tests, but not from rank 0.
fn reserve_port() -> (Option<Socket>, u16) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (cfg!(target_os = "linux").then_some(socket), port)
}
