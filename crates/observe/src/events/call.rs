//! A call of a C function, with its arguments and its outcome.

use std::cell::Cell;
use std::fmt;

use super::Handle;
use softverbs_model::Error;

#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// The name by which the program calls it, such as `ibv_post_send`.
    pub function: &'static str,
    pub kind: CallKind,
    pub arguments: &'a [Argument],
    /// The kernel's id of the calling thread.
    pub thread: u32,
    /// When the call began, in nanoseconds on [`softverbs_os::clock`].
    pub start: u64,
}

impl Call<'_> {
    /// The objects among the arguments, in order, without null pointers.
    pub fn objects(&self) -> impl Iterator<Item = Handle> {
        (self.arguments.iter()).filter_map(|argument| match argument.value {
            Value::Object(handle) if handle != Handle::NULL => Some(handle),
            _ => None,
        })
    }

    /// The first object among the arguments, which is the one that the call acts on.
    pub fn object(&self) -> Option<Handle> {
        self.objects().next()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallKind {
    /// Creates, changes, queries or destroys something.
    Control,
    /// Hands requests or receives to a queue.
    Post,
    /// `ibv_wr_start`.
    BatchStart,
    /// An `ibv_wr_*` call that adds to a batch.
    BatchStep,
    /// `ibv_wr_abort`. `ibv_wr_complete` ends a batch too, and is a `Post`.
    BatchAbort,
    /// `ibv_poll_cq`.
    Poll,
    /// `ibv_start_poll`, which begins a round of extended polling only if it returns 0.
    PollStart,
    /// `ibv_next_poll`.
    PollNext,
    /// `ibv_end_poll`.
    PollEnd,
    /// Can sleep until an event comes. `rdma_connect`, `rdma_accept` and `rdma_disconnect` do so on a
    /// synchronous id.
    Wait,
}

#[derive(Clone, Copy, Debug)]
pub struct Argument {
    pub name: &'static str,
    pub value: Value,
}

/// An argument or a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Void,
    Signed(i64),
    Unsigned(u64),
    /// A pointer to a verbs or CM object.
    Object(Handle),
    /// Any other pointer.
    Address(usize),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Void => f.write_str("void"),
            Self::Signed(number) => write!(f, "{number}"),
            Self::Unsigned(number) => write!(f, "{number}"),
            Self::Object(Handle(0)) | Self::Address(0) => f.write_str("NULL"),
            Self::Object(Handle(address)) | Self::Address(address) => write!(f, "{address:#x}"),
        }
    }
}

/// How a call has failed.
#[derive(Debug)]
pub struct Failure<'a> {
    pub errno: i32,
    /// The cause, if our device or an injected fault has refused the call. The system's libraries give
    /// none.
    pub cause: Option<&'a Error>,
    /// A reader sets this if it has told the user the cause, which is then not logged.
    pub is_explained: Cell<bool>,
}
