use std::io::Write;
use std::path::PathBuf;

/// Looks for `program` on `PATH`, or where a variable such as `BURNRING_TEST_TORCHRUN` says. If there
/// is none, it calls [`skip`].
#[track_caller]
pub fn find_or_skip(program: &str, how_to_install: &str) -> Option<PathBuf> {
    let given = std::env::var_os(format!("BURNRING_TEST_{}", program.to_uppercase()));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).map(|folder| folder.join(program));
    let found = given.map(PathBuf::from).into_iter().chain(on_path).find(|path| path.is_file());
    if found.is_none() {
        skip(program, how_to_install);
    }
    found
}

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

/// Whether this much memory is free. If not, it calls [`skip_unavailable`].
pub fn has_memory_or_skip(gibibytes: u64, what: &str) -> bool {
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let available = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let kibibytes = available.and_then(|text| text.trim_end_matches("kB").trim().parse().ok());
    let has_it = kibibytes.is_some_and(|kibibytes: u64| kibibytes >= gibibytes << 20);
    if !has_it {
        skip_unavailable(what, &format!("it needs {gibibytes} GiB of free memory"));
    }
    has_it
}
