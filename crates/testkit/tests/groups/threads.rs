//! What programs may count on when they move burnring's types between threads and tasks.

use std::fmt::Debug;

use burnring_core::{CommError, Store};
use burnring_group::{BackendType, Mesh, Pending, ProcessGroup, Settings, SharedBuffer, TcpComm};
use burnring_testkit::on_threads;

const fn is_shared<T: Send + Sync + Debug + 'static>() {}

const _: () = {
    is_shared::<(ProcessGroup, Mesh, TcpComm, Store, Settings, CommError)>();
    is_shared::<(Pending<Vec<f32>>, SharedBuffer<f32>)>();
};

const _: fn() = || {
    fn is_send(_: impl Future + Send) {}
    is_send(ProcessGroup::new(BackendType::Native, 0, 1, "127.0.0.1", 29500));
};

#[test]
fn several_threads_watch_one_pending_call() {
    on_threads(2, |group| {
        let pending = group.all_gather_async(vec![group.rank() as u8]);
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| assert!(pending.wait_for(std::time::Duration::from_secs(100))));
            }
        });
        assert_eq!(pending.wait().unwrap(), [[0], [1]]);
    });
}
