//! The size of the heaps of glibc's secondary malloc arenas: `heap_max_size` in `malloc/arena.c`.

use std::ffi::CStr;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The maximum size of such a heap, which is also its alignment. The first call allocates.
pub fn arena_heap() -> u64 {
    // A `OnceLock` will not do, because a fork could leave it locked for ever.
    static SIZE: AtomicU64 = AtomicU64::new(0);
    if SIZE.load(Relaxed) == 0 {
        SIZE.store(huge_page().map_or(64 << 20, |page| 4 * page), Relaxed);
    }
    SIZE.load(Relaxed)
}

/// The huge page size that the tunable `glibc.malloc.hugetlb` selects, from glibc 2.35. The value 2
/// means the system's default size, and a larger value is a size in bytes.
fn huge_page() -> Option<u64> {
    let tunables = std::env::var("GLIBC_TUNABLES").ok()?;
    let value = (tunables.rsplit(':')).find_map(|it| it.strip_prefix("glibc.malloc.hugetlb="))?;
    let size = match value.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok()?,
        None => value.parse().ok()?,
    };
    let kib = match size {
        ..2 => return None,
        2 => {
            let memory = std::fs::read_to_string("/proc/meminfo").ok()?;
            let line = (memory.lines()).find_map(|line| line.strip_prefix("Hugepagesize:"))?;
            line.split_whitespace().next()?.parse().ok()?
        }
        _ => Some(size >> 10).filter(|kib| {
            Path::new(&format!("/sys/kernel/mm/hugepages/hugepages-{kib}kB")).exists()
        })?,
    };
    (minor_version()? >= 35).then_some(kib << 10)
}

fn minor_version() -> Option<u32> {
    // SAFETY: the function returns a static C string, such as "2.36".
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    version.to_str().ok()?.split('.').nth(1)?.parse().ok()
}
