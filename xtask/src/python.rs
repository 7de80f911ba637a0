//! The step of `cargo xtask lint` for the Python of the benchmarks.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::cargo::run;

pub(crate) fn lint() -> Result<()> {
    if ["ruff", "mypy"].iter().any(|tool| Command::new(tool).arg("--version").output().is_err()) {
        println!("SKIPPED the checks of Python: pip install ruff mypy");
        return Ok(());
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for words in ["format --check", "check"] {
        run(Command::new("ruff").args(words.split(' ')).arg("--no-cache").arg(&root))?;
    }

    let target = std::env::var_os("CARGO_TARGET_DIR").map_or(root.join("target"), Into::into);
    let mut mypy = Command::new("mypy");
    mypy.arg("--strict").arg("--cache-dir").arg(target.join("mypy")).arg(root.join("benches"));
    match std::env::var_os("BURNRING_TEST_TORCHRUN") {
        // The Python beside it has PyTorch's types.
        Some(torchrun) => {
            mypy.arg("--python-executable").arg(Path::new(&torchrun).with_file_name("python"))
        }
        None => mypy.arg("--ignore-missing-imports"),
    };
    run(&mut mypy)
}
