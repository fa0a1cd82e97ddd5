//! Reaching the private memory of the process that a request is for.
//!
//! In this process that is `memcpy`. In another it is `process_vm_writev` and `process_vm_readv`,
//! or, where Yama, seccomp or a PID namespace refuses those, the `/proc/self/mem` that the owner
//! opened and sent.

use std::ffi::c_void;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, fence};

use arrayvec::ArrayVec;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags};

use super::span::{Bytes, Sink, Source, Span};
use super::{Doing, Fd, Generation, last_errno, random};
use crate::model::{MAX_SGE, Result};

/// A list's spans, with a GRH before them, the guard, and one cut for the last word.
type Vectors<'a, const W: bool> = ArrayVec<Span<'a, W>, { MAX_SGE + 3 }>;

/// What a process gives its peers so that they can reach its memory.
#[derive(Debug)]
pub struct Door {
    /// A page at a random address. A process id can come to name a stranger, after an `exec` or a
    /// death, so each copy by id begins with this page, and fails whole if it is absent.
    guard: u64,
    file: Option<Fd>,
    generation: Generation,
}

impl Door {
    pub fn open() -> Result<Self> {
        // Heaps, stacks, libraries and sanitizers all keep away from this range.
        let hint = (0x2000_0000_0000 + random() % 0x3000_0000_0000) & !0xffff;
        let hint = std::ptr::without_provenance_mut(hint as usize);
        // SAFETY: without MAP_FIXED this replaces nothing, and the advice is for the new page.
        let page = unsafe {
            let protection = ProtFlags::READ | ProtFlags::WRITE;
            let page = rustix::mm::mmap_anonymous(hint, 1, protection, MapFlags::PRIVATE)
                .doing("map a page")?;
            let _ = rustix::mm::madvise(page, 1, Advice::LinuxDontFork);
            page
        };
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        // `self` would be the main thread, which may have exited.
        let file =
            Fd::open(|| rustix::fs::open("/proc/thread-self/mem", flags, Mode::empty())).ok();
        Ok(Self {
            guard: page.expose_provenance() as u64,
            file,
            generation: Generation::current(),
        })
    }

    pub fn guard(&self) -> u64 {
        self.guard
    }

    pub fn file(&self) -> Option<&Fd> {
        self.file.as_ref()
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: `open` mapped this page, and nothing in this process refers to it.
            let _ = unsafe {
                rustix::mm::munmap(
                    std::ptr::with_exposed_provenance_mut(self.guard as usize),
                    1,
                )
            };
        }
    }
}

/// Why bytes did not move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyError {
    /// The process has ended, or runs another program.
    Gone,
    /// Some of the memory is not mapped, or is protected.
    Unmapped,
    /// Every way is refused.
    Refused,
}

/// Whether a copy has to fail on a page that another process has protected since registering it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// As for pages that an adapter has pinned.
    Ignored,
    /// Where possible: `/proc/self/mem` overrides protections.
    Obeyed,
}

/// The memory of one process.
#[derive(Debug)]
pub enum Memory {
    Own,
    Other(Process),
}

/// Another process, as its [`Door`] shows it.
#[derive(Debug)]
pub struct Process {
    pid: libc::pid_t,
    guard: u64,
    file: Option<Fd>,
    /// Cleared the first time that a copy by process id is refused.
    by_pid: AtomicBool,
}

impl Memory {
    /// `pid` is 0 for a process that this PID namespace cannot see.
    pub fn of_peer(pid: libc::pid_t, guard: u64, file: Option<Fd>) -> Self {
        Self::Other(Process {
            pid,
            guard,
            file,
            by_pid: AtomicBool::new(pid != 0),
        })
    }

    #[inline]
    pub fn is_own(&self) -> bool {
        matches!(self, Self::Own)
    }

    /// Copies `from` to `address`. The last word becomes visible last, since programs poll it.
    ///
    /// # Safety
    /// In this process, the range must be writable, and no Rust reference may cover it.
    #[inline(always)]
    pub unsafe fn write(
        &self,
        address: u64,
        from: Source<'_>,
        protection: Protection,
    ) -> Result<(), CopyError> {
        let end = address.wrapping_add(from.len() as u64);
        let last_word = (end.wrapping_sub(1) & !7).max(address);
        let (body, tail) = from.split((last_word - address) as usize);
        match self {
            Self::Own => {
                // SAFETY: these are the two parts of the caller's range.
                let (to_body, to_tail) = unsafe {
                    (
                        Span::new(address, body.len() as u32),
                        Span::new(last_word, tail.len() as u32),
                    )
                };
                body.copy_to(to_body);
                fence(Release);
                tail.copy_to(to_tail);
                Ok(())
            }
            // The kernel copies one vector after the other, and x86 keeps that order.
            Self::Other(process) if cfg!(target_arch = "x86_64") || body.len() == 0 => {
                process.copy(address, &[body, tail], protection)
            }
            Self::Other(process) => {
                process.copy(address, &[body], protection)?;
                fence(Release);
                process.copy(last_word, &[tail], protection)
            }
        }
    }

    /// Fills `to` from `address`.
    ///
    /// # Safety
    /// In this process, the range must be readable.
    #[inline]
    pub unsafe fn read(
        &self,
        address: u64,
        to: Sink<'_>,
        protection: Protection,
    ) -> Result<(), CopyError> {
        match self {
            Self::Own => {
                // SAFETY: the caller's promise.
                to.copy_from(unsafe { Span::new(address, to.len() as u32) });
                Ok(())
            }
            Self::Other(process) => process.copy(address, &[to], protection),
        }
    }
}

impl Process {
    /// Moves bytes between `parts` and `address`: into the parts if they are writable.
    fn copy<const W: bool>(
        &self,
        address: u64,
        parts: &[Bytes<'_, W>],
        protection: Protection,
    ) -> Result<(), CopyError> {
        let len: usize = parts.iter().map(Bytes::len).sum();
        if len == 0 {
            return Ok(());
        }
        let scratch = [0.into()];
        let mut vectors = Vectors::new();
        vectors.push(Span::of_words(&scratch));
        for part in parts {
            vectors.extend(part.spans());
        }
        // Within a page, the file is the faster way, and it needs no guard.
        let prefers_file = vectors.len() == 2
            && len <= 4096
            && self.file.is_some()
            && protection == Protection::Ignored;
        if !prefers_file && self.by_pid.load(Relaxed) {
            match self.copy_by_pid(address, &vectors, len) {
                Ok(moved) if moved == 8 + len => return Ok(()),
                Ok(_) => return Err(self.why_short()),
                // A process whose main thread has exited cannot be named either, yet lives.
                Err(_) if self.file.is_some() => self.by_pid.store(false, Relaxed),
                Err(Errno::FAULT | Errno::SRCH) => return Err(CopyError::Gone),
                Err(_) => {}
            }
        }
        let file = self.file.as_ref().ok_or(CopyError::Refused)?;
        match Self::copy_by_file(file, address, &vectors[1..]) {
            Ok(moved) if moved == len => Ok(()),
            Ok(0) => Err(CopyError::Gone),
            _ => Err(self.why_short()),
        }
    }

    /// The process can die between two vectors of one copy. Then its file gives no bytes at all.
    #[cold]
    fn why_short(&self) -> CopyError {
        match (self.file.as_ref()).map(|file| rustix::io::pread(file, &mut [0], self.guard)) {
            Some(Ok(0)) => CopyError::Gone,
            _ => CopyError::Unmapped,
        }
    }

    fn copy_by_pid<const W: bool>(
        &self,
        address: u64,
        local: &[Span<'_, W>],
        len: usize,
    ) -> Result<usize, Errno> {
        let vector = |address: u64, iov_len| libc::iovec {
            iov_base: address as *mut c_void,
            iov_len,
        };
        let remote = [vector(self.guard, 8), vector(address, len)];
        let call = if W {
            libc::SYS_process_vm_readv
        } else {
            libc::SYS_process_vm_writev
        };
        // SAFETY: a `Span` is an `iovec` that is valid here, and written only if `W`. The kernel
        // checks the remote ones.
        let moved = unsafe {
            libc::syscall(
                call,
                self.pid,
                local.as_ptr(),
                local.len(),
                remote.as_ptr(),
                remote.len(),
                0usize,
            )
        };
        usize::try_from(moved).map_err(|_| last_errno())
    }

    fn copy_by_file<const W: bool>(
        file: &Fd,
        address: u64,
        local: &[Span<'_, W>],
    ) -> Result<usize, Errno> {
        let (call, base, count) = match local {
            [one] => (
                if W {
                    libc::SYS_pread64
                } else {
                    libc::SYS_pwrite64
                },
                one.base.cast_const(),
                one.len,
            ),
            _ => (
                if W {
                    libc::SYS_preadv
                } else {
                    libc::SYS_pwritev
                },
                local.as_ptr().cast(),
                local.len(),
            ),
        };
        // SAFETY: as in `copy_by_pid`.
        let moved = unsafe { libc::syscall(call, file.as_raw_fd(), base, count, address, 0usize) };
        usize::try_from(moved).map_err(|_| last_errno())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    fn write(memory: &Memory, to: &[AtomicU64], text: &[u8]) -> Result<(), CopyError> {
        // SAFETY: the tests give words that are long enough, and atomics may be written.
        unsafe {
            memory.write(
                to.as_ptr().expose_provenance() as u64 + 1,
                Span::from(text).bytes(),
                Protection::Ignored,
            )
        }
    }

    fn text(words: &[AtomicU64]) -> Vec<u8> {
        words
            .iter()
            .flat_map(|word| word.load(Relaxed).to_ne_bytes())
            .collect()
    }

    #[test]
    fn every_way_writes_the_same_bytes() {
        let door = Door::open().unwrap();
        let file = door.file().unwrap().duplicate().ok();
        let pid = std::process::id() as libc::pid_t;
        for memory in [
            Memory::Own,
            Memory::of_peer(pid, door.guard(), None),
            Memory::of_peer(0, 0, file),
        ] {
            let words = [0.into(), 0.into()];
            assert_eq!(write(&memory, &words, b"twelve bytes"), Ok(()));
            assert_eq!(text(&words), b"\0twelve bytes\0\0\0");
        }
    }

    #[test]
    fn a_process_without_the_guard_page_is_not_written() {
        let guard = Door::open().unwrap().guard();
        let stranger = Memory::of_peer(std::process::id() as libc::pid_t, guard, None);
        let words = [0.into()];
        assert_eq!(write(&stranger, &words, b"x"), Err(CopyError::Gone));
        assert_eq!(text(&words), [0; 8]);
    }
}
