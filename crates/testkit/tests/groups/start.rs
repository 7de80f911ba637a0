use std::collections::HashMap;

use burnring_core::{CommError, CommResult, ErrorKind, Link, Rank, ReduceOp, Transport};
use burnring_group::{BackendType, DistributedBackend, ProcessGroup, Settings, register_transport};
use burnring_testkit::Ranks;

#[test]
fn ranks_that_are_tasks_of_one_thread_meet() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let ranks = [2, 0, 1].map(|rank| {
        runtime.spawn(async move {
            let group = ProcessGroup::new(BackendType::Native, rank, 3, "localhost", port).await?;
            assert_eq!(group.backend().read().unwrap().rank(), rank);
            group.all_reduce_async(vec![rank as u8], ReduceOp::Sum).await
        })
    });
    assert!(ranks.into_iter().all(|rank| runtime.block_on(rank).unwrap().unwrap() == [3]));
}

#[test]
fn a_join_that_is_given_up_frees_its_port_for_the_next_try() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let join = move |rank| ProcessGroup::new(BackendType::Native, rank, 2, "127.0.0.1", port);
    let mut first = Box::pin(join(0));
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    while std::net::TcpStream::connect(("127.0.0.1", port)).is_err() {
        assert!(first.as_mut().poll(&mut context).is_pending());
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    drop(first);
    for rank in [0, 1].map(|rank| runtime.spawn(join(rank))) {
        assert_eq!(runtime.block_on(rank).unwrap().unwrap().world_size(), 2);
    }
}

#[test]
fn with_no_launcher_a_process_is_a_group_of_one() {
    let group = ProcessGroup::with_settings(&Settings::new().ignore_environment()).unwrap();
    assert_eq!(
        (group.rank(), group.world_size(), group.backend_type()),
        (0, 1, BackendType::Native)
    );
}

#[test]
fn a_name_that_nothing_has_is_refused_before_any_waiting() {
    let absent_peers = || {
        Settings::new()
            .ignore_environment()
            .rank(1)
            .world_size(2)
            .master_addr("127.0.0.1")
            .master_port(1)
    };
    let cases = [
        (
            absent_peers().transport("rdma"),
            "no transport \"rdma\": BURNRING_TRANSPORT takes auto, shm, tcp",
        ),
        (absent_peers().backend("ncl"), "no backend \"ncl\": BURNRING_BACKEND takes auto, native"),
    ];
    for (settings, words) in cases {
        let error = ProcessGroup::with_settings(&settings).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidSetting && error.to_string().contains(words),
            "{error}"
        );
    }
    for &library in DistributedBackend::ALL.iter().filter(|it| !it.is_compiled_in()) {
        let error = ProcessGroup::with_settings(&absent_peers().backend(library)).unwrap_err();
        let feature = format!("turn on the feature `{}`", BackendType::from(library));
        assert!(error.to_string().contains(&feature), "{error}");
        assert_eq!(library.version(), Err(error));
    }
    assert!(register_transport("TCP", |_| unreachable!()).is_err());
}

#[test]
#[cfg(target_os = "linux")]
fn a_rank_that_cannot_make_shared_memory_uses_tcp_at_both_ends() {
    use rustix::process::{Resource, Rlimit, setrlimit};

    let ranks = Ranks::new(3).configure(|rank, settings| {
        if rank == 2 {
            setrlimit(Resource::Fsize, Rlimit { current: Some(4096), maximum: None }).unwrap();
        }
        settings
    });
    ranks.on_processes(|group| {
        for peer in (0..3).filter(|peer| *peer != group.rank()) {
            let expected = if peer == 2 || group.rank() == 2 { "tcp" } else { "shm" };
            assert_eq!(group.transport_to(peer), Some(expected));
        }
        burnring_testkit::conformance::check_group(&group);
    });
}

#[test]
fn every_rank_learns_why_one_could_not_open_its_transport() {
    register_transport("flaky", |job| match job.rank() {
        1 => Err(CommError::new(ErrorKind::Backend, "the card is unplugged")),
        _ => Ok(Box::new(Hopeful)),
    })
    .unwrap();
    struct Hopeful;

    impl Transport for Hopeful {
        fn connect(&mut self, _: &[Rank]) -> CommResult<HashMap<Rank, Box<dyn Link>>> {
            Ok(HashMap::new())
        }
    }

    let port = std::net::TcpListener::bind("127.0.77.9:0")
        .or_else(|_| std::net::TcpListener::bind("127.0.0.1:0"));
    let master = port.unwrap().local_addr().unwrap();
    let join = move |rank| {
        let settings =
            Settings::new().ignore_environment().rank(rank).world_size(3).transport("flaky");
        ProcessGroup::with_settings(
            &settings.master_addr(master.ip().to_string()).master_port(master.port()),
        )
    };
    for rank in [0, 1, 2].map(|rank| std::thread::spawn(move || join(rank))) {
        let error = rank.join().unwrap().unwrap_err();
        assert!(error.to_string().contains("the card is unplugged"), "{error}");
    }
}

#[test]
fn a_store_that_is_kept_does_not_keep_its_rank_in_the_job() {
    let stores = Ranks::new(2).on_threads(|group| {
        if group.rank() == 1 {
            assert!(group.barrier().unwrap_err().to_string().contains("rank 0 left the job"));
        }
        group.store()
    });
    assert!(stores[0].set("late", "value").is_err());
}
