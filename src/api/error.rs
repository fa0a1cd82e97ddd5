//! The errors of the API.

use std::{fmt, io};

use super::work::Memory;
use super::{Buffer, Completion, EventKind, Operation, Status};

/// The result of a call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// A program can rely on the variant, on numbers, on `function`, and on an `attribute` that is the
/// name of a method or a parameter, such as `"send_depth"`. All other text is for people, and may
/// change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no such device, or no library to drive it.
    #[error("no RDMA device: {reason}")]
    #[non_exhaustive]
    NoDevice {
        /// What was looked for, and what was found.
        reason: String,
    },
    /// A setting of the built-in device cannot be used.
    #[error("{reason}")]
    #[non_exhaustive]
    Setting {
        /// Which setting, and why.
        reason: String,
    },
    /// A number is more than the device, the queue or the memory allows.
    #[error("{attribute} is {value}, and the limit is {limit}")]
    #[non_exhaustive]
    Limit {
        /// The name of the value that is too large.  Where a builder has a method for it, this is
        /// that method's name.
        attribute: &'static str,
        /// The value that was given.
        value: u64,
        /// The largest value that is allowed.
        limit: u64,
    },
    /// An argument cannot be used.
    #[error("{attribute} {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The argument: its name, or words that describe it.
        attribute: &'static str,
        /// What is wrong with the argument.
        reason: &'static str,
    },
    /// The library or the kernel refused a call.
    #[error("{function}: {reason}")]
    #[non_exhaustive]
    Call {
        /// The C function, such as `ibv_reg_mr`.
        function: &'static str,
        /// The `errno` of the call.
        errno: i32,
        /// The cause, as far as it is known. The built-in device gives more detail than the
        /// `errno`.
        reason: String,
    },
    /// The queue is full. Polling its completion queue makes room.
    #[error("the queue is full: all {depth} places wait for a completion to be taken")]
    #[non_exhaustive]
    QueueFull {
        /// The depth of the queue.
        depth: u32,
    },
    /// A request completed with an error.
    #[error("the {operation} failed: {status}")]
    #[non_exhaustive]
    Failed {
        /// The kind of request.
        operation: Operation,
        /// The status of its completion.
        status: Status,
    },
    /// The call's timeout has expired.
    #[error("timed out")]
    TimedOut,
    /// The queue pair has no peer yet.
    #[error("the queue pair is not connected")]
    NotConnected,
    /// One of the two ends has ended the connection.
    #[error("the connection has ended")]
    Disconnected,
    /// The connection ended without being closed, so messages may have been lost. One end aborted
    /// it, or the peer's process ended.
    #[error("the connection was aborted, or the peer's process ended")]
    Aborted,
    /// An asynchronous event has put the queue pair in the error state, for example because the peer
    /// violated a region's access rights.
    #[error("the queue pair has failed with the event {event:?}")]
    #[non_exhaustive]
    QueuePairFailed {
        /// The event.
        event: EventKind,
    },
    /// The device has failed or been removed. Everything that was created on it is unusable.
    #[error("the device has failed")]
    DeviceFailed,
    /// Nobody listens at the address, or the peer rejected the connection.
    #[error("the connection was refused{}", rejection_text(*.reason))]
    #[non_exhaustive]
    Rejected {
        /// The reason that the connection manager gave. On InfiniBand and RoCE, 8 says that nobody
        /// listens, and 28 that the peer's program said no.
        reason: i32,
        /// The peer's private data, padded with zeros.
        private_data: Vec<u8>,
    },
    /// The connection manager could not reach the address.
    #[error("cannot {step}: {}", io::Error::from_raw_os_error(*.errno))]
    #[non_exhaustive]
    Unreachable {
        /// The step that failed.
        step: &'static str,
        /// The `errno` that the connection manager reported.
        errno: i32,
    },
}

fn rejection_text(reason: i32) -> String {
    match reason {
        8 => ": nobody listens there".into(),
        28 => " by the peer".into(),
        _ => format!(" with reason {reason}"),
    }
}

impl Error {
    /// Returns [`Error::Limit`] if `value` is above `limit`.
    #[inline]
    pub(super) fn check(
        attribute: &'static str,
        value: impl TryInto<u64>,
        limit: impl TryInto<u64>,
    ) -> Result<()> {
        let (value, limit) = (
            value.try_into().unwrap_or(u64::MAX),
            limit.try_into().unwrap_or(0),
        );
        if value <= limit {
            return Ok(());
        }
        Err(Self::Limit {
            attribute,
            value,
            limit,
        })
    }

    /// Like [`Error::check`], but also refuses 0.
    pub(super) fn check_positive(
        attribute: &'static str,
        value: impl TryInto<u64>,
        limit: impl TryInto<u64>,
    ) -> Result<()> {
        match value.try_into().unwrap_or(u64::MAX) {
            0 => Err(Self::invalid(attribute, "must be at least 1")),
            value => Self::check(attribute, value, limit),
        }
    }

    #[inline]
    pub(super) fn invalid(attribute: &'static str, reason: &'static str) -> Self {
        Self::Invalid { attribute, reason }
    }

    /// Converts the failure of a system call.
    pub(super) fn io(function: &'static str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        Self::Call {
            function,
            errno: error.raw_os_error().unwrap_or(libc::EINVAL),
            reason: error.to_string(),
        }
    }

    /// Converts a failure to start the built-in device or a thread.
    pub(super) fn starting(error: softverbs_model::Error) -> Self {
        let reason = error.to_string();
        match error {
            softverbs_model::Error::Setting(_) => Self::Setting { reason },
            _ => Self::Call {
                function: "ibv_open_device",
                errno: error.errno(),
                reason,
            },
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Kind;
        let kind = match &error {
            Error::NoDevice { .. } => Kind::NotFound,
            Error::Setting { .. } | Error::Limit { .. } | Error::Invalid { .. } => {
                Kind::InvalidInput
            }
            Error::Call { errno, .. } | Error::Unreachable { errno, .. } => {
                Self::from_raw_os_error(*errno).kind()
            }
            Error::QueueFull { .. } => Kind::WouldBlock,
            Error::Failed { .. } | Error::QueuePairFailed { .. } | Error::Aborted => {
                Kind::ConnectionAborted
            }
            Error::DeviceFailed => Kind::NetworkDown,
            Error::TimedOut => Kind::TimedOut,
            Error::NotConnected => Kind::NotConnected,
            Error::Disconnected => Kind::ConnectionReset,
            Error::Rejected { .. } => Kind::ConnectionRefused,
        };
        Self::new(kind, error)
    }
}

/// A post that was refused, or an awaited request that failed, with the buffers that it was given.
///
/// `?` turns it into an [`Error`], and drops the buffers.
#[derive(Debug)]
pub struct PostError(Box<PostFailure>);

#[derive(Debug)]
struct PostFailure {
    error: Error,
    posted: usize,
    refused: usize,
    /// Dropping memory can run the program's code, so none is dropped while the error is built.
    memory: Vec<Memory>,
}

impl PostError {
    /// `memory` has an item for each request that is refused.
    #[cold]
    pub(super) fn new(
        error: Error,
        posted: usize,
        memory: impl IntoIterator<Item = Memory>,
    ) -> Self {
        let memory = Vec::from_iter(memory);
        Self(Box::new(PostFailure {
            error,
            posted,
            refused: memory.len(),
            memory,
        }))
    }

    /// The error of a request that was posted. Without a completion, its buffers are still in flight.
    #[cold]
    pub(super) fn after_post(error: Error, completion: Option<Completion>) -> Self {
        Self(Box::new(PostFailure {
            error,
            posted: 1,
            refused: 0,
            memory: Vec::from_iter(completion.map(Completion::into_memory)),
        }))
    }

    /// The reason for the refusal or the failure.
    pub fn error(&self) -> &Error {
        &self.0.error
    }

    /// How many requests of a batch the device took before it refused one. Those will complete.
    pub fn posted(&self) -> usize {
        self.0.posted
    }

    /// How many further requests were taken from the iterator but not posted. To continue the
    /// iterator without a gap, build these again first.
    pub fn refused(&self) -> usize {
        self.0.refused
    }

    /// The buffers of the requests that were refused or failed, in the order in which they were
    /// given. An awaited request that timed out, or whose device failed, may still be in flight, and
    /// then returns none.
    pub fn into_buffers(self) -> Vec<Buffer> {
        let memory = self.0.memory.into_iter();
        memory.flat_map(Memory::into_buffers).collect()
    }
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.error.fmt(f)
    }
}

impl std::error::Error for PostError {}

impl From<PostError> for Error {
    fn from(refused: PostError) -> Self {
        refused.0.error
    }
}

impl From<PostError> for io::Error {
    fn from(refused: PostError) -> Self {
        refused.0.error.into()
    }
}

/// A registration that failed, with the value that owns the memory.
///
/// `?` turns it into an [`Error`], and drops that value.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct RegisterError<T> {
    error: Error,
    owner: T,
}

impl<T> RegisterError<T> {
    pub(super) fn new(error: Error, owner: T) -> Self {
        Self { error, owner }
    }

    /// The reason for the failure.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The value that was to be registered, unchanged.
    pub fn into_owner(self) -> T {
        self.owner
    }
}

/// Leaves out the owner, which may have gigabytes to show.
impl<T> fmt::Debug for RegisterError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegisterError").field(&self.error).finish()
    }
}

impl<T> From<RegisterError<T>> for Error {
    fn from(failed: RegisterError<T>) -> Self {
        failed.error
    }
}

impl<T> From<RegisterError<T>> for io::Error {
    fn from(failed: RegisterError<T>) -> Self {
        failed.error.into()
    }
}
