//! Which descriptor numbers are ours. The table takes no lock and never calls `malloc`, because the
//! hooks read and change it in signal handlers.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::{ForkGeneration, last_errno};

const CHUNK_LEN: usize = 2048;

type FdChunk = [FdEntry; CHUNK_LEN];

static FIRST_CHUNK: FdChunk = [const { FdEntry::new() }; _];
/// The chunks after the first, each mapped on first use and never unmapped. Index 0 is unused.
static CHUNKS: [AtomicPtr<FdChunk>; 2048] = [const { AtomicPtr::new(null_mut()) }; _];
/// One more than the highest number that has ever had an entry.
static END: AtomicUsize = AtomicUsize::new(0);
/// The fork generation and the id of the process whose descriptors the table lists.
static OWNER: AtomicU64 = AtomicU64::new(0);

/// Tells an [`Fd`](super::Fd) from all others, whatever number it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Serial(NonZeroU64);

impl Serial {
    pub fn unique() -> Self {
        static USED: AtomicU64 = AtomicU64::new(0);
        Self(NonZeroU64::MIN.saturating_add(USED.fetch_add(1, Relaxed)))
    }
}

/// How to tell that a number still names the file that we opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileMark(u64);

const F_SETSIG: libc::c_long = 10;
const F_GETSIG: libc::c_long = 11;
/// A signal that glibc keeps for itself, so no program gives it to `F_SETSIG`.
const TAG: libc::c_long = 33;

fn fcntl(number: RawFd, command: libc::c_long, argument: libc::c_long) -> Result<i64, Errno> {
    // SAFETY: both commands that we use take an integer, and touch no memory.
    match unsafe {
        libc::syscall(
            libc::SYS_fcntl,
            libc::c_long::from(number),
            command,
            argument,
        )
    } {
        -1 => Err(last_errno()),
        value => Ok(value),
    }
}

impl FileMark {
    const TAGGED: Self = Self(1);

    /// Tags the open file by setting its I/O signal, which has no effect without `O_ASYNC`. The inode
    /// would not do for all files: every epoll set and every timerfd has the same one.
    pub fn tag(file: BorrowedFd<'_>) -> Self {
        fcntl(file.as_raw_fd(), F_SETSIG, TAG).map_or_else(|_| Self::inode(file), |_| Self::TAGGED)
    }

    /// For a file that cannot be tagged, or must not be because the program has it too.
    pub fn inode(file: BorrowedFd<'_>) -> Self {
        let stat = rustix::fs::fstat(file);
        Self(stat.map_or(0, |stat| stat.st_dev.rotate_left(40) ^ stat.st_ino) << 2 | 2)
    }
}

/// Whether the API shows a descriptor to the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    Hidden,
    Visible,
}

/// Counts a system call in [`FdEntry::is_in_use`] until this is dropped.
pub struct FdUse(&'static FdEntry);

impl Drop for FdUse {
    #[inline]
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Release);
    }
}

/// What the table knows of one descriptor number.
pub struct FdEntry {
    /// The [`Serial`] of the `Fd` that has the number, or 0.
    serial: AtomicU64,
    mark: AtomicU64,
    /// The id of a thread of ours that sleeps in `poll` on the number, or 0.
    sleeper: AtomicU32,
    /// The number of [`FdUse`]s.
    users: AtomicU32,
    is_hidden: AtomicBool,
}

impl FdEntry {
    const fn new() -> Self {
        Self {
            serial: AtomicU64::new(0),
            mark: AtomicU64::new(0),
            sleeper: AtomicU32::new(0),
            users: AtomicU32::new(0),
            is_hidden: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn serial(&self) -> Option<Serial> {
        NonZeroU64::new(self.serial.load(SeqCst)).map(Serial)
    }

    pub fn mark(&self) -> FileMark {
        FileMark(self.mark.load(Relaxed))
    }

    pub fn is_hidden(&self) -> bool {
        self.is_hidden.load(Relaxed)
    }

    /// Fails if the `Fd` with this serial no longer has the number. The user counts itself and then
    /// reads the serial, and a hook clears the serial and then reads the count, so one sees the other.
    #[inline]
    pub fn begin_use(&'static self, serial: Serial) -> Option<FdUse> {
        self.users.fetch_add(1, SeqCst);
        Some(FdUse(self)).filter(|_| self.serial() == Some(serial))
    }

    pub fn is_in_use(&self) -> bool {
        self.users.load(SeqCst) != 0
    }

    /// For a forked child, which has none of the threads that were using the number.
    pub fn forget_users(&self) {
        self.users.store(0, Relaxed);
    }

    pub fn sleeper(&self) -> u32 {
        self.sleeper.load(Relaxed)
    }

    pub fn set_sleeper(&self, thread: u32) {
        self.sleeper.store(thread, Relaxed);
    }

    /// Gives the number to an `Fd`. If another still had it, that one is lost.
    pub fn set(&self, serial: Serial, mark: FileMark, visibility: Visibility) {
        self.is_hidden
            .store(visibility == Visibility::Hidden, Relaxed);
        self.mark.store(mark.0, Relaxed);
        self.set_sleeper(0);
        self.serial.store(serial.0.get(), Release);
    }

    /// Takes the number from its `Fd`, and says whether there was one.
    pub fn clear(&self) -> bool {
        self.serial().is_some_and(|serial| self.clear_if(serial))
    }

    /// Takes the number from the `Fd` with this serial, and says whether that had it.
    pub fn clear_if(&self, serial: Serial) -> bool {
        let cleared = (self.serial).compare_exchange(serial.0.get(), 0, SeqCst, Relaxed);
        cleared.is_ok()
    }

    /// Asks the kernel whether `number` still names the file that was entered here.
    pub fn names_its_file(&self, number: RawFd) -> bool {
        match self.mark() {
            // Any other error comes from a seccomp filter, and says nothing about the descriptor.
            FileMark::TAGGED => fcntl(number, F_GETSIG, 0)
                .map_or_else(|errno| errno != Errno::BADF, |signal| signal == TAG),
            // SAFETY: `fstat` does no harm to another's file, and fails if the number is not open.
            mark => mark == FileMark::inode(unsafe { BorrowedFd::borrow_raw(number) }),
        }
    }
}

#[inline]
fn chunk(index: usize) -> Option<&'static FdChunk> {
    match index {
        0 => Some(&FIRST_CHUNK),
        // SAFETY: the pointer is null, or `make_entry` has mapped it for good. Zeros are valid entries.
        _ => unsafe { CHUNKS.get(index)?.load(Acquire).as_ref() },
    }
}

/// The entry for `number`, if the table has grown that far.
#[inline]
pub fn entry(number: RawFd) -> Option<&'static FdEntry> {
    let number = usize::try_from(number).ok()?;
    Some(&chunk(number / CHUNK_LEN)?[number % CHUNK_LEN])
}

/// The entry for `number`. There is none if the table cannot grow that far.
pub fn make_entry(number: RawFd) -> Option<&'static FdEntry> {
    let place = CHUNKS.get(number as usize / CHUNK_LEN)?;
    if entry(number).is_none() {
        let (len, protection) = (size_of::<FdChunk>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, and is removed again only if it was not published.
        unsafe {
            let new = mmap_anonymous(null_mut(), len, protection, MapFlags::PRIVATE).ok()?;
            if (place.compare_exchange(null_mut(), new.cast(), AcqRel, Acquire)).is_err() {
                let _ = munmap(new, len);
            }
        }
    }
    END.fetch_max(number as usize + 1, AcqRel);
    entry(number)
}

/// The entries in use among `numbers`, in order.
pub fn entries(numbers: RangeInclusive<RawFd>) -> impl Iterator<Item = (RawFd, &'static FdEntry)> {
    let last = (END.load(Acquire) as RawFd - 1).min(*numbers.end());
    (*numbers.start()..=last)
        .filter_map(|number| Some((number, entry(number)?)))
        .filter(|(_, entry)| entry.serial().is_some())
}

/// Records that the table lists the calling process's descriptors.
pub fn claim_for_this_process() {
    let generation = u64::from(ForkGeneration::current().number()) + 1;
    if OWNER.load(Relaxed) >> 32 != generation {
        OWNER.store(generation << 32 | u64::from(std::process::id()), Relaxed);
    }
}

/// False in the child of a `vfork` or of a bare `clone`, which runs no fork handler. Such a child sees
/// its parent's table, but has descriptors of its own.
pub fn is_of_this_process() -> bool {
    OWNER.load(Relaxed) as u32 == std::process::id()
}
