//! A backend's call that waits for a rank that never comes. The group's own checks would catch that
//! first, so these call the backend directly.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use burn_std::DType;
use burnring_core::{Call, CommError, CommResult, ErrorKind, ReduceOp, Reduction};
use burnring_group::ProcessGroup;

use crate::Ranks;

/// Time for a call to begin waiting. A slow one makes the check weaker, but never fails it.
const MOMENT: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn abort(ranks: &Ranks) {
    let groups = ranks.on_threads(|group| group);
    let waiting = call_alone(&groups[0], None);
    std::thread::sleep(MOMENT);

    // As when a rank is lost, the group fails first.
    groups[0].abort("a test");
    groups[0].backend().read().unwrap().abort(&CommError::new(ErrorKind::Aborted, "a test"));

    expect_error(&waiting, "a call that is under way when the backend is aborted");
    expect_error(&call_alone(&groups[0], None), "a call after an abort");
}

pub(super) fn timeout(ranks: &Ranks) {
    let groups = ranks.on_threads(|group| group);
    expect_error(&call_alone(&groups[0], Some(MOMENT)), "a call that is past its timeout");
}

/// Its thread is left behind if the call never ends.
fn call_alone(group: &ProcessGroup, timeout: Option<Duration>) -> Receiver<CommResult<()>> {
    let (backend, (report, outcome)) = (group.backend().clone(), mpsc::channel());
    let (mut call, sum) = (Call::default(), Reduction::new(DType::F32, ReduceOp::Sum).unwrap());
    call.timeout = timeout;
    std::thread::spawn(move || {
        let result = backend.read().unwrap().all_reduce(&call, &mut [0; 4], sum);
        // The check's own thread is to be the one that closes the backend.
        drop(backend);
        let _ = report.send(result);
    });
    outcome
}

fn expect_error(outcome: &Receiver<CommResult<()>>, what: &str) {
    match outcome.recv_timeout(PATIENCE) {
        Ok(result) => assert!(result.is_err(), "{what} must fail, but succeeded"),
        Err(error) => panic!("{what} must fail, but did not return: {error}"),
    }
}
