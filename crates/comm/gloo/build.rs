//! Compiles the bridge to Gloo.

use std::env;
use std::path::PathBuf;

fn main() {
    for file in ["src/bridge.rs", "src/bridge.h", "src/bridge.cc", "src/abortable.h"] {
        println!("cargo::rerun-if-changed={file}");
    }
    for variable in ["DOCS_RS", "GLOO_ROOT"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    // docs.rs has no Gloo, and links nothing.
    if env::var_os("DOCS_RS").is_some() {
        return;
    }
    let mut build = cxx_build::bridge("src/bridge.rs");
    if let Some(root) = env::var_os("GLOO_ROOT").map(PathBuf::from) {
        build.include(root.join("include"));
        println!("cargo::rustc-link-search=native={}", root.join("lib").display());
    }
    // Gloo's own headers are not free of warnings.
    build.file("src/bridge.cc").std("c++17").warnings(false);
    if let Err(error) = build.try_compile("burnring-gloo") {
        eprintln!("{error}");
        println!(
            "cargo::error=the feature `gloo` needs a C++ compiler and Gloo: install libgloo-dev, \
             or set GLOO_ROOT to the folder that has Gloo's include and lib"
        );
    }
    println!("cargo::rustc-link-lib=gloo");
}
