//! Compiles the direct calls of each library whose feature is on.

use std::env;
use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=src/mpi.c");
    println!("cargo::rerun-if-changed=src/gloo.cc");
    if cfg!(feature = "mpi") {
        let compiler = env::var_os("MPICC").unwrap_or_else(|| "mpicc".into());
        cc::Build::new().compiler(compiler).file("src/mpi.c").compile("direct_mpi");
    }
    if cfg!(feature = "gloo") {
        let mut build = cc::Build::new();
        build.includes(env::var_os("GLOO_ROOT").map(|root| Path::new(&root).join("include")));
        // Gloo's arithmetic is in its headers, and gets the vector instructions that ours has.
        build.flag_if_supported("-march=native").warnings(false);
        build.cpp(true).std("c++17").file("src/gloo.cc").compile("direct_gloo");
    }
}
