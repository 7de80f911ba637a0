//! Gathers the repository's documentation as the default text to learn from. It is built into the
//! program, which therefore runs in any folder and on any host.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let readme = PathBuf::from(env::var_os("CARGO_PKG_README").expect("set by cargo"));
    let docs = readme.with_file_name("docs");
    println!("cargo::rerun-if-changed={}", readme.display());
    let mut pages = vec![readme];
    // A package of this example has only the README.
    if docs.exists() {
        println!("cargo::rerun-if-changed={}", docs.display());
        for entry in fs::read_dir(docs)? {
            pages.push(entry?.path());
        }
    }
    pages.retain(|page| page.is_file() && page.extension().is_some_and(|ending| ending == "md"));
    pages.sort();

    let text = pages.iter().map(fs::read).collect::<io::Result<Vec<_>>>()?.concat();
    fs::write(Path::new(&env::var_os("OUT_DIR").expect("set by cargo")).join("docs.txt"), text)
}
