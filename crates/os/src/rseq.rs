//! Copies that another process can revoke while the copying thread is stopped.
//!
//! Each store is made in a restartable sequence (`rseq(2)`) that first compares a word of shared
//! memory. The kernel aborts a sequence whose thread is preempted, stopped or signalled. So a thread
//! that was stopped when the word changed stores nothing more when it continues.

use std::arch::asm;
use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicIsize, AtomicU64, fence};

use super::biased_mutex::thread_pointer;

/// How many consecutive aborts without progress make a copy give up. A debugger that steps through a
/// sequence aborts it every time.
const ABORTS: u32 = 4;

/// glibc's `RSEQ_SIG`. The kernel checks that this value precedes each abort handler.
#[cfg(target_arch = "x86_64")]
const SIGNATURE: u32 = 0x5305_3053;
#[cfg(target_arch = "aarch64")]
const SIGNATURE: u32 = 0xd428_bc00;

/// glibc's `__rseq_offset`, from the thread pointer to the thread's area. It is 0 if glibc has none.
static GLIBC_OFFSET: AtomicIsize = AtomicIsize::new(0);

/// The right to store, for as long as `word` holds `expected`.
#[derive(Clone, Copy, Debug)]
pub struct Permit<'a> {
    pub word: &'a AtomicU64,
    pub expected: u64,
}

impl Permit<'_> {
    #[inline(always)]
    pub fn is_valid(&self) -> bool {
        self.word.load(SeqCst) == self.expected
    }
}

/// Looks up where glibc keeps each thread's rseq area. glibc registers them from version 2.35.
pub fn prepare() {
    // SAFETY: glibc defines both as constants of these types. The last call clears the error that a
    // miss leaves for the program.
    unsafe {
        let find = |name: &std::ffi::CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        let size = find(c"__rseq_size").cast::<u32>().as_ref();
        match size.zip(find(c"__rseq_offset").cast::<isize>().as_ref()) {
            Some((0, _)) => {}
            Some((_, offset)) => GLIBC_OFFSET.store(*offset, Relaxed),
            None => _ = libc::dlerror(),
        }
    }
}

/// The kernel's `struct rseq`.
#[repr(C, align(32))]
struct RseqArea {
    cpu_id_start: u32,
    /// Negative until the area is registered.
    cpu_id: i32,
    descriptor: u64,
    rest: [u64; 2],
}

const UNREGISTERED: i32 = -1;
const REFUSED: i32 = -2;

/// The registered rseq area of the current thread. It is not `Send`.
#[derive(Clone, Copy)]
pub struct RseqThread(*mut RseqArea);

/// Runs `$body` as a sequence, if the permit is valid. `$committed` runs only if `$body` was not
/// aborted. The data at label 2 is the kernel's `struct rseq_cs`.
#[cfg(target_arch = "x86_64")]
macro_rules! sequence {
    ($area:expr, $permit:expr, [$($body:literal),*], [$($committed:literal),*], $($operands:tt)*) => {
        asm!(
            ".pushsection .data.rel.ro, \"aw\"",
            ".balign 32",
            "2: .quad 0, 3f, 4f - 3f, 5f",
            ".popsection",
            "lea {scratch}, [rip + 2b]",
            "mov [{area} + 8], {scratch}",
            "3: cmp [{word}], {expected}",
            "jne 5f",
            $($body,)*
            "4:",
            $($committed,)*
            "jmp 5f",
            ".byte 0x0f, 0xb9, 0x3d",
            ".long {signature}",
            "5:",
            area = in(reg) $area,
            word = in(reg) $permit.word.as_ptr(),
            expected = in(reg) $permit.expected,
            scratch = out(reg) _,
            signature = const SIGNATURE,
            $($operands)*
            options(nostack),
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! sequence {
    ($area:expr, $permit:expr, [$($body:literal),*], [$($committed:literal),*], $($operands:tt)*) => {
        asm!(
            ".pushsection .data.rel.ro, \"aw\"",
            ".balign 32",
            "2: .quad 0, 3f, 4f - 3f, 5f",
            ".popsection",
            "adrp {scratch}, 2b",
            "add {scratch}, {scratch}, :lo12:2b",
            "str {scratch}, [{area}, #8]",
            "3: ldar {scratch}, [{word}]",
            "cmp {scratch}, {expected}",
            "b.ne 5f",
            $($body,)*
            "4:",
            $($committed,)*
            "b 5f",
            ".inst {signature}",
            "5:",
            area = in(reg) $area,
            word = in(reg) $permit.word.as_ptr(),
            expected = in(reg) $permit.expected,
            scratch = out(reg) _,
            signature = const SIGNATURE,
            $($operands)*
            options(nostack),
        )
    };
}

impl RseqThread {
    /// Returns `None` under valgrind, before Linux 4.18, or where a seccomp filter refuses `rseq`.
    #[inline(always)]
    pub fn of_this_thread() -> Option<Self> {
        let area = match GLIBC_OFFSET.load(Relaxed) {
            0 => own_area(),
            offset => std::ptr::with_exposed_provenance_mut(
                (thread_pointer() as usize).wrapping_add_signed(offset),
            ),
        };
        // SAFETY: it is this thread's area, and the kernel writes it only between instructions.
        (unsafe { (&raw const (*area).cpu_id).read_volatile() } >= 0).then_some(Self(area))
    }

    /// Stores each byte once, and returns how many it has stored. Those are fewer than `len` if the
    /// permit has been revoked, or if the sequence is always aborted.
    ///
    /// # Safety
    /// `from` is readable, and `to` writable, for `len` bytes.
    #[inline(always)]
    pub unsafe fn copy(
        self,
        permit: Permit<'_>,
        from: *const u8,
        to: *mut u8,
        len: usize,
    ) -> usize {
        // SAFETY: the caller's promise.
        unsafe {
            match self.attempt(permit, from, to, len) {
                done if done == len => done,
                done => self.resume(permit, from, to, len, done),
            }
        }
    }

    /// Stores `value` in `word` with release ordering, and returns whether it has.
    #[inline(always)]
    pub fn store(self, permit: Permit<'_>, word: &AtomicU64, value: u64) -> bool {
        fence(Release);
        // SAFETY: `value` and `word` have eight bytes, and an atomic may be written through a shared
        // reference.
        unsafe { self.attempt(permit, (&raw const value).cast(), word.as_ptr().cast(), 8) == 8 }
    }

    /// # Safety
    /// As for [`RseqThread::copy`].
    #[cold]
    unsafe fn resume(
        self,
        permit: Permit<'_>,
        from: *const u8,
        to: *mut u8,
        len: usize,
        mut done: usize,
    ) -> usize {
        let mut aborts = 0;
        while done < len && aborts < ABORTS && permit.is_valid() {
            // SAFETY: this is the rest of the caller's range.
            let more = unsafe { self.attempt(permit, from.add(done), to.add(done), len - done) };
            aborts = if more == 0 { aborts + 1 } else { 0 };
            done += more;
        }
        done
    }

    /// Runs one sequence, and returns how many bytes it has stored.
    ///
    /// # Safety
    /// As for [`RseqThread::copy`].
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn attempt(self, permit: Permit<'_>, from: *const u8, to: *mut u8, len: usize) -> usize {
        let mut left = len;
        // SAFETY: the caller's promise. An abort keeps the registers, which count what is left.
        unsafe {
            if len == 8 {
                sequence!(
                    self.0, permit,
                    ["mov {scratch}, [{from}]", "mov [{to}], {scratch}"],
                    ["xor {left:e}, {left:e}"],
                    from = in(reg) from, to = in(reg) to, left = inout(reg) left,
                );
            } else {
                sequence!(
                    self.0, permit, ["rep movsb"], [],
                    inout("rsi") from => _, inout("rdi") to => _, inout("rcx") left,
                );
            }
        }
        len - left
    }

    /// # Safety
    /// As for [`RseqThread::copy`].
    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    unsafe fn attempt(self, permit: Permit<'_>, from: *const u8, to: *mut u8, len: usize) -> usize {
        let mut at = to;
        // SAFETY: the caller's promise. An abort keeps the registers, and each store advances `at`.
        unsafe {
            sequence!(
                self.0, permit,
                [
                    "6: sub {scratch}, {end}, {at}", "cmp {scratch}, #16", "b.lo 7f",
                    "ldp {scratch}, {second}, [{from}], #16", "stp {scratch}, {second}, [{at}], #16", "b 6b",
                    "7: tbz {scratch}, #3, 8f", "ldr {scratch}, [{from}], #8", "str {scratch}, [{at}], #8",
                    "8: cmp {at}, {end}", "b.eq 4f",
                    "ldrb {scratch:w}, [{from}], #1", "strb {scratch:w}, [{at}], #1", "b 8b"
                ],
                [],
                from = inout(reg) from => _, at = inout(reg) at, end = in(reg) to.add(len),
                second = out(reg) _,
            );
        }
        at.addr() - to.addr()
    }
}

/// Registers an area for a thread that has none from glibc, on first use.
#[inline(never)]
fn own_area() -> *mut RseqArea {
    thread_local! {
        static AREA: UnsafeCell<RseqArea> = const {
            UnsafeCell::new(RseqArea { cpu_id_start: 0, cpu_id: UNREGISTERED, descriptor: 0, rest: [0; 2] })
        };
    }
    let area = AREA.with(UnsafeCell::get);
    // SAFETY: only this thread and the kernel use the area, which lasts as long as the thread.
    unsafe {
        let cpu_id = &raw mut (*area).cpu_id;
        if cpu_id.read_volatile() == UNREGISTERED
            && libc::syscall(
                libc::SYS_rseq,
                area,
                size_of::<RseqArea>(),
                0usize,
                SIGNATURE,
            ) != 0
        {
            cpu_id.write_volatile(REFUSED);
        }
    }
    area
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy(rseq: RseqThread, permit: Permit<'_>, from: &[u8]) -> (usize, Vec<u8>) {
        let mut to = vec![0; from.len()];
        // SAFETY: `from` and `to` have the same length.
        let done = unsafe { rseq.copy(permit, from.as_ptr(), to.as_mut_ptr(), from.len()) };
        (done, to)
    }

    #[test]
    fn a_copy_stores_only_while_its_permit_holds() {
        prepare();
        let rseq = RseqThread::of_this_thread().expect("the kernel has rseq");
        let (word, bytes) = (&AtomicU64::new(7), Vec::from_iter(1..=200));
        for len in [0, 1, 8, 9, 31, 200] {
            let [valid, revoked] = [7, 8].map(|expected| Permit { word, expected });
            assert_eq!(
                copy(rseq, valid, &bytes[..len]),
                (len, bytes[..len].to_vec())
            );
            assert_eq!(copy(rseq, revoked, &bytes[..len]), (0, vec![0; len]));
        }
    }

    /// Page faults and timer interrupts abort a copy that takes this long many times.
    #[test]
    fn an_aborted_copy_goes_on_where_it_was() {
        prepare();
        let rseq = RseqThread::of_this_thread().expect("the kernel has rseq");
        let bytes = Vec::from_iter(1..=251).repeat(200_000);
        let permit = Permit {
            word: &AtomicU64::new(0),
            expected: 0,
        };
        let (done, copied) = copy(rseq, permit, &bytes);
        assert!(done == bytes.len() && copied == bytes);
    }
}
