//! Stands in for both `libcuda` and `libnccl`. The tests build it and load it under those names.
//!
//! Streams are threads, a card's memory has addresses that the host cannot use, and communicators move
//! and reduce bytes over Unix sockets. A call that breaks one of CUDA's or NCCL's rules ends the process
//! with the rule. As on NVLink, work that waits for a lost peer waits until it is aborted.

// The contracts of the exported functions are NVIDIA's.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks, non_snake_case)]

mod arithmetic;
mod collectives;
mod communicator;
mod driver;
mod mesh;
mod ptx;

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;
use std::time::Duration;

macro_rules! rule {
    ($holds:expr, $($rule:tt)*) => {
        if !$holds {
            $crate::broken(&format!($($rule)*))
        }
    };
}
use rule;

fn broken(rule: &str) -> ! {
    eprintln!("a rule was broken: {rule}");
    std::process::abort()
}

/// What the test has asked for, such as a fault.
static SETTINGS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());
static JOURNAL: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn setting(name: &str) -> Option<String> {
    SETTINGS.lock().unwrap().get(name).cloned()
}

fn note(call: impl ToString) {
    JOURNAL.lock().unwrap().push(call.to_string());
}

fn wait_until(mut is_over: impl FnMut() -> bool) {
    while !is_over() {
        std::thread::sleep(Duration::from_micros(200));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn double_set(name: *const c_char, value: *const c_char) {
    let [name, value] = [name, value].map(|text| CStr::from_ptr(text).to_str().unwrap().to_owned());
    SETTINGS.lock().unwrap().insert(name, value);
}

/// The calls since the last look, one on each line.
#[unsafe(no_mangle)]
extern "C" fn double_journal() -> *const c_char {
    CString::new(std::mem::take(&mut *JOURNAL.lock().unwrap()).join("\n")).unwrap().into_raw()
}
