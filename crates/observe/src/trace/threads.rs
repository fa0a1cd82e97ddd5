//! The rings of a traced process: each thread gets one at its first call, and hands it on when it ends.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use rustix::io::Errno;
use softverbs_os::exit::{self, ExitHandler};
use softverbs_os::mapped_file::MappedFile;
use softverbs_os::socket::{LocalConnection, SocketName};
use softverbs_os::wait::Backoff;
use softverbs_os::{lock, namespace, random};

use super::record::{Hello, Mode};
use super::ring::{Producer, Ring};

/// How often to try a command whose socket has a full backlog.
const TRIES: usize = 100;

/// The rings that one process shares with one command.
pub struct Rings {
    pub mode: Mode,
    command: SocketName,
    token: u64,
    /// The rings of threads that have ended.
    spare: Mutex<Vec<Producer>>,
    exit_mark: OnceLock<Arc<ExitMark>>,
}

impl Rings {
    pub fn new(mode: Mode, command: SocketName) -> Self {
        Self {
            mode,
            command,
            token: random(),
            spare: Mutex::default(),
            exit_mark: OnceLock::new(),
        }
    }

    /// The same command's rings in a forked child, which has none yet.
    pub fn for_child(&self) -> Self {
        Self::new(self.mode, self.command.clone())
    }

    /// A ring for the calling thread.
    pub fn take(&self) -> Result<Producer, Errno> {
        if let Some(spare) = lock(&self.spare).pop() {
            return Ok(spare);
        }
        let (ring, file) = MappedFile::<Ring>::create("softverbs-trace")?;
        let name = std::fs::read("/proc/self/comm").unwrap_or_default();
        let hello = Hello {
            version: Hello::VERSION,
            token: self.token,
            name: String::from_utf8_lossy(name.trim_ascii_end()).into(),
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            network: namespace("net"),
        };
        let hello = postcard::to_stdvec(&hello).or(Err(Errno::INVAL))?;
        // The message waits in the kernel, even if this process is killed before the command reads it.
        let send = || LocalConnection::to(&self.command)?.send(&hello, &[file.as_fd()]);
        let (mut sent, mut backoff) = (send(), Backoff::default());
        for _ in 0..TRIES {
            if matches!(sent, Err(Errno::AGAIN | Errno::TOOMANYREFS)) {
                backoff.sleep();
                sent = send();
            }
        }
        sent?;
        let ring: &'static MappedFile<Ring> = Box::leak(Box::new(ring));
        self.exit_mark.get_or_init(|| {
            let pid = std::process::id();
            let mark = Arc::new(ExitMark { ring, pid });
            exit::register(Arc::downgrade(&mark) as _);
            mark
        });
        Ok(Producer::new(ring, self.mode))
    }

    pub fn give_back(&self, producer: Producer) {
        lock(&self.spare).push(producer);
    }
}

/// Lets the command tell a process that exits from one that crashes.
struct ExitMark {
    ring: &'static Ring,
    pid: u32,
}

impl ExitHandler for ExitMark {
    fn try_run(&self) -> bool {
        true
    }

    fn note_exit(&self) {
        // The child of a `vfork` shares our memory.
        if std::process::id() == self.pid {
            self.ring.has_exited.store(1, Relaxed);
        }
    }
}
