//! Libraries are loaded once in each process, so each test runs in a process of its own.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use burnring_group::{ProcessGroup, Settings};
use burnring_testkit::Ranks;
use libloading::Library;

const INSIDE: &str = "BURNRING_TEST_INSIDE";

/// Runs `test` in a process that finds the double under the usual names.
pub(crate) fn on_double(test: impl FnOnce()) {
    on_double_with(&[], test);
}

pub(crate) fn on_double_with(variables: &[(&str, &str)], test: impl FnOnce()) {
    isolated(&[("libcuda.so.1", double()), ("libnccl.so.2", double())], &[], variables, test);
}

/// Runs this test again in a process that looks for libraries in `folders` and then among `libraries`,
/// which are a name and a file each. There it runs `test`.
pub(crate) fn isolated(
    libraries: &[(&str, &Path)],
    folders: &[&Path],
    variables: &[(&str, &str)],
    test: impl FnOnce(),
) {
    if std::env::var_os(INSIDE).is_some() {
        return test();
    }
    let links = tempfile::tempdir().unwrap();
    for (name, file) in libraries {
        std::os::unix::fs::symlink(file, links.path().join(name)).unwrap();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"NCCL_") {
            command.env_remove(name);
        }
    }
    let path = std::env::join_paths(folders.iter().copied().chain([links.path()])).unwrap();
    command.env(INSIDE, "1").env("LD_LIBRARY_PATH", path).envs(variables.iter().copied());
    let output = command.output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains("1 passed"), "{out}{err}");
}

pub(crate) fn double() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| build(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/double/lib.rs")))
}

/// Compiles a shared library, unless one was built before from the same files beside `source`.
pub(crate) fn build(source: &Path) -> PathBuf {
    let (folder, mut hasher) = (Path::new(env!("CARGO_TARGET_TMPDIR")), DefaultHasher::new());
    for file in source.parent().unwrap().read_dir().unwrap() {
        std::fs::read(file.unwrap().path()).unwrap().hash(&mut hasher);
    }
    let library = folder.join(format!("nccl-double-{:016x}.so", hasher.finish()));
    if !library.exists() {
        let scratch = tempfile::tempdir_in(folder).unwrap();
        let built = scratch.path().join("library.so");
        let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args(["--edition=2024", "--crate-type=cdylib", "-Copt-level=1", "-Cpanic=abort"]);
        let status = rustc.args([source.as_os_str(), OsStr::new("-o"), built.as_os_str()]).status();
        assert!(status.unwrap().success(), "cannot build {source:?}");
        std::fs::rename(built, &library).unwrap();
    }
    library
}

/// A job on NCCL.
pub(crate) fn ranks(count: usize) -> Ranks {
    ranks_with(count, |settings| settings)
}

pub(crate) fn ranks_with(count: usize, change: fn(Settings) -> Settings) -> Ranks {
    let ranks = Ranks::new(count).deadline(Duration::from_secs(200));
    ranks.configure(move |_, settings| change(settings.backend("nccl")))
}

/// Why a group of one cannot be had.
pub(crate) fn refusal() -> String {
    let settings = Settings::new().ignore_environment().backend("nccl");
    ProcessGroup::with_settings(&settings).unwrap_err().to_string()
}

/// A function of the double.
///
/// # Safety
///
/// `F` is its type.
pub(crate) unsafe fn function<F: Copy>(name: &str) -> F {
    // SAFETY: Loading the double runs nothing.
    static DOUBLE: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new(double()) }.unwrap());
    // SAFETY: The caller vouches for the type, and the double stays loaded.
    *unsafe { DOUBLE.get(name) }.unwrap()
}

/// Changes how the double behaves in this process.
pub(crate) fn set(name: &str, value: &str) {
    let [name, value] = [name, value].map(|text| CString::new(text).unwrap());
    // SAFETY: That is its type, and it copies both strings.
    let set: extern "C" fn(*const c_char, *const c_char) = unsafe { function("double_set") };
    set(name.as_ptr(), value.as_ptr());
}

/// What the double has been asked since the last look.
pub(crate) fn journal() -> Vec<String> {
    // SAFETY: That is its type, and it returns a string that it never frees.
    let text = unsafe { CStr::from_ptr(function::<extern "C" fn() -> _>("double_journal")()) };
    text.to_str().unwrap().lines().map(str::to_owned).collect()
}

/// The reductions and copies among those.
pub(crate) fn transfers() -> Vec<String> {
    let mut calls = journal();
    calls.retain(|call| ["ncclAll", "upload", "download"].iter().any(|name| call.contains(name)));
    calls
}

#[track_caller]
pub(crate) fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
    assert!(!text.contains('\n'), "{text:?} is more than a line");
}
