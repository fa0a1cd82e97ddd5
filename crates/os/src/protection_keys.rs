//! Protection keys (pkeys(7)), with which a thread may deny itself access to pages. An adapter ignores them.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::maps::{self, Mapping};

const ALL_RIGHTS: u32 = 0;

static ARE_IN_USE: OnceLock<&AtomicBool> = OnceLock::new();

/// Takes the flag that the hooks set once the program has given a key to any pages.
pub fn set_flag(are_in_use: &'static AtomicBool) {
    ARE_IN_USE.get_or_init(|| are_in_use);
}

/// Whether the hooks have seen the program give a key to any pages.
#[inline]
pub fn are_in_use() -> bool {
    ARE_IN_USE.get().is_some_and(|flag| flag.load(Relaxed))
}

/// The parts of the readable `pages` that have a key other than the default one.
pub(crate) fn keyed_parts(pages: &Range<u64>) -> Vec<Range<u64>> {
    if !are_in_use() {
        return Vec::new();
    }
    let mappings = maps::of(pages.clone()).unwrap_or_else(|| vec![Mapping::plain(pages.clone())]);
    let keyed = mappings.into_iter().filter(has_key);
    keyed.map(|mapping| mapping.range).collect()
}

/// Whether a readable mapping has a key other than the default one.
pub(crate) fn has_key(mapping: &Mapping) -> bool {
    are_in_use() && cpu::needs_key(mapping.range.start)
}

/// Gives the calling thread, which is one of ours, access under every key for good.
pub(crate) fn allow_all() {
    cpu::set_rights(ALL_RIGHTS);
}

/// The calling thread has access under every key until this is dropped.
pub struct AllKeysAllowed {
    earlier: u32,
    /// Rights belong to a thread.
    _not_send: PhantomData<*const ()>,
}

impl AllKeysAllowed {
    /// Returns `None` if no keys are in use, or this CPU's rights cannot be set.
    #[cold]
    pub fn begin() -> Option<Self> {
        are_in_use().then_some(())?;
        Some(Self {
            earlier: cpu::set_rights(ALL_RIGHTS)?,
            _not_send: PhantomData,
        })
    }
}

impl Drop for AllKeysAllowed {
    fn drop(&mut self) {
        cpu::set_rights(self.earlier);
    }
}

#[cfg(target_arch = "x86_64")]
mod cpu {
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid, __cpuid_count};
    use std::sync::atomic::AtomicU8;
    use std::sync::atomic::Ordering::Relaxed;

    /// The answer is kept, since `cpuid` is slow in a virtual machine. A signal handler may ask, so there is no lock.
    fn has_keys() -> bool {
        const OSPKE: u32 = 1 << 4;
        const UNKNOWN: u8 = 2;
        static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
        if ANSWER.load(Relaxed) == UNKNOWN {
            let answer = __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ecx & OSPKE != 0;
            ANSWER.store(answer.into(), Relaxed);
        }
        ANSWER.load(Relaxed) == 1
    }

    /// Sets this thread's PKRU register, and returns its earlier value.
    pub fn set_rights(rights: u32) -> Option<u32> {
        has_keys().then_some(())?;
        let earlier;
        // SAFETY: the kernel has enabled these instructions, which change only this thread's rights.
        unsafe {
            asm!("rdpkru", out("eax") earlier, in("ecx") 0, out("edx") _, options(nostack));
            asm!("wrpkru", in("eax") rights, in("ecx") 0, in("edx") 0, options(nostack));
        }
        Some(earlier)
    }

    /// Has the kernel read `address` while this thread has only the default key. `/proc/self/smaps` would say
    /// the same, but takes as long as a walk of all page tables.
    pub fn needs_key(address: u64) -> bool {
        const ONLY_DEFAULT: u32 = !0b11;
        const NO_OPERATION: i64 = -1;
        if !has_keys() {
            return false;
        }
        let result: i64;
        // SAFETY: as above. `rt_sigprocmask` reads the set, and then refuses the operation. The thread, whose
        // stack may have a key, touches no memory until it has its rights back.
        unsafe {
            asm!(
                "xor ecx, ecx",
                "rdpkru",
                "mov {rights:e}, eax",
                "mov eax, {only_default}",
                "wrpkru",
                "mov eax, {call}",
                "syscall",
                "mov {result}, rax",
                "mov eax, {rights:e}",
                "xor ecx, ecx",
                "wrpkru",
                only_default = const ONLY_DEFAULT,
                call = const libc::SYS_rt_sigprocmask,
                rights = out(reg) _,
                result = out(reg) result,
                in("rdi") NO_OPERATION,
                in("rsi") address,
                inout("rdx") 0u64 => _,
                in("r10") 8u64,
                out("rax") _,
                out("rcx") _,
                out("r11") _,
                options(nostack),
            );
        }
        result == -i64::from(libc::EFAULT)
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod cpu {
    pub fn set_rights(_rights: u32) -> Option<u32> {
        None
    }

    /// Any page may.
    pub fn needs_key(_address: u64) -> bool {
        true
    }
}
