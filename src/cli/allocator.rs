//! Tunes the allocator, so that the command keeps to its memory limit.

/// mimalloc's `mi_option_purge_delay`, which its Rust bindings do not name.
const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
/// Upkeep and large joins free memory in bursts. Holding it for mimalloc's usual second adds 30 to
/// 80 MiB to the peak. A plain fetch keeps that second, since it reuses its memory at once.
const SHORT_PURGE_MILLIS: std::ffi::c_long = 30;

/// Call it before any other thread starts.
pub(super) fn tune(frees_in_bursts: bool) {
    // Huge pages make the allocator's half-used blocks resident, which costs a third more memory.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    if frees_in_bursts {
        // SAFETY: It sets a number that mimalloc knows, and no other thread reads it yet.
        #[expect(unsafe_code)]
        unsafe {
            libmimalloc_sys::mi_option_set(PURGE_DELAY, SHORT_PURGE_MILLIS);
        }
    }
}
