//! Lines on stderr that name the cause of a failure.

use std::collections::HashSet;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::MaybeUninit;
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::time::Timespec;

use super::lock;
use super::thread::without_signals;
use softverbs_model::settings::LogLevel;

/// The limit on distinct kinds of failure, so that a faulty peer cannot make the set grow without
/// bound.
const MAX_KINDS: usize = 4096;

#[derive(Debug, Default)]
pub struct Log {
    level: LogLevel,
    reported: Mutex<HashSet<u64>>,
}

/// A key that identifies a kind of failure. It is the same in every process that runs the same build.
pub fn kind(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}

impl Log {
    pub fn new(level: LogLevel) -> Self {
        Self {
            level,
            ..Self::default()
        }
    }

    /// Reports a failure, if it is the first of its [`kind`].
    pub fn warn(&self, kind: u64, text: impl Display) {
        let is_first = || {
            let mut reported = lock(&self.reported);
            reported.len() < MAX_KINDS && reported.insert(kind)
        };
        if self.level == LogLevel::Debug || self.level == LogLevel::Warn && is_first() {
            write_line(text);
        }
    }

    pub fn debug(&self, text: impl Display) {
        if self.level == LogLevel::Debug {
            write_line(text);
        }
    }
}

/// Writes a line with one `write`, so that the lines of several processes do not mix. Control
/// characters are escaped.
fn write_line(text: impl Display) {
    let mut line = format!("softverbs[{}]: ", std::process::id());
    for c in text.to_string().chars() {
        if c.is_control() {
            line.extend(c.escape_default())
        } else {
            line.push(c)
        }
    }
    line.push('\n');
    write_to_stderr(&line);
}

/// Writes `text` with one `write`, and takes no lock. If stderr is a pipe that nobody reads, or a file
/// at its size limit, the resulting signal is discarded.
pub fn write_to_stderr(text: &str) {
    without_signals(|| {
        let mut pending = MaybeUninit::uninit();
        // SAFETY: `sigpending` only writes the set.
        unsafe { libc::sigpending(pending.as_mut_ptr()) };
        let signal = match rustix::io::write(std::io::stderr(), text.as_bytes()) {
            Err(Errno::PIPE) => libc::SIGPIPE,
            Err(Errno::FBIG) => libc::SIGXFSZ,
            _ => return,
        };
        // SAFETY: the set has been written, and the kernel only reads the mask and the time. libc's
        // own `sigtimedwait` is a cancellation point.
        unsafe {
            // A signal that was pending before the write belongs to the program, and must stay.
            if libc::sigismember(pending.as_ptr(), signal) == 0 {
                let (mask, at_once) = (1u64 << (signal - 1), Timespec::default());
                let call = libc::SYS_rt_sigtimedwait;
                libc::syscall(call, &mask, 0usize, &at_once, size_of_val(&mask));
            }
        }
    });
}
