//! Sends the program's calls of `memcpy` and `memmove` through the counter in `speed/copies.rs`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-link-arg-bin=gpu-check=-Wl,--wrap=memcpy,--wrap=memmove");
    }
}
