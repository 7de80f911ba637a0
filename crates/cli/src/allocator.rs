//! Tunes the C library's allocator for training.

#![allow(unsafe_code)]

/// Has freed memory stay in the process. glibc would map each large tensor anew, and a step on the CPU would spend a
/// good part of its time in page faults. One heap serves all threads, so that none grows while another has room.
///
/// Call it before any thread is started.
pub(crate) fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (parameter, value) in
        [(libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, -1), (libc::M_ARENA_MAX, 1)]
    {
        // SAFETY: It takes no pointer, and each value is a documented one.
        unsafe { libc::mallopt(parameter, value) };
    }
}
