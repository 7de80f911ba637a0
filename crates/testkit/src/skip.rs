use std::io::Write;

/// Says that a test did not check `what`, and gives the line that installs what it lacks.
///
/// # Panics
///
/// If `BURNRING_TEST_NO_SKIPS` is `1`.
#[track_caller]
pub fn skip(what: &str, how_to_install: &str) {
    let forbidden = std::env::var_os("BURNRING_TEST_NO_SKIPS").is_some_and(|value| value == "1");
    assert!(!forbidden, "skips are forbidden, and {what} needs: {how_to_install}");
    skip_unavailable(what, how_to_install);
}

/// Says that a test did not check `what` for lack of something that cannot be installed, such as a
/// GPU or a privilege.
///
/// `cargo test` hides output, so the line also goes to the file that `BURNRING_TEST_SKIP_LOG` names.
pub fn skip_unavailable(what: &str, why: &str) {
    let line = format!("SKIPPED {what}: {why}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
    if let Some(path) = std::env::var_os("BURNRING_TEST_SKIP_LOG") {
        let log = std::fs::File::options().create(true).append(true).open(path);
        log.and_then(|mut log| log.write_all(line.as_bytes()))
            .expect("cannot write the log of skips");
    }
}
