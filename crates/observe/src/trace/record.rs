//! What a traced thread writes to its ring. The command and the library are always of one build, so this
//! is not a stored format.
//!
//! The records of the data path are fixed structures, which cost a few stores. All others are [`Note`]s.

use std::borrow::Cow;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// What a thread does when its ring is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It overwrites its oldest records. The command reads the ring only after a crash or a timeout.
    Recent,
    /// It drops calls and counts them, so that the program keeps its pace.
    Lossy,
    /// It waits for the command.
    Complete,
}

impl Mode {
    pub(super) const ALL: [Self; 3] = [Self::Recent, Self::Lossy, Self::Complete];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Recent => "recent",
            Self::Lossy => "lossy",
            Self::Complete => "complete",
        }
    }
}

/// The message that carries a ring to the command.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    /// Tells the process from others that have had its id, and from its own image before an `exec`.
    pub token: u64,
    pub name: String,
    pub host: String,
    /// The inode of its network namespace.
    pub network: u64,
}

impl Hello {
    /// Changes with the layout of the ring or of a record.
    pub const VERSION: u32 = 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Tag {
    /// The object that the call acts on, and then the function's name.
    Enter,
    Return,
    Wqe,
    Cqe,
    Polls,
    Note,
}

/// A record, as the command reads it.
#[derive(Debug)]
pub enum Record {
    Enter { function: Rc<str>, object: u64 },
    Return(Return),
    Wqe(Wqe),
    Cqe(Cqe),
    Polls(Polls),
    Note(Note),
}

impl Record {
    /// Returns `None` for a record that the program has damaged.
    pub fn decode(tag: Tag, bytes: &[u8]) -> Option<Self> {
        Some(match tag {
            Tag::Enter => {
                let (object, name) = u64::read_from_prefix(bytes).ok()?;
                let is_identifier = name.iter().all(|c| c.is_ascii_alphanumeric() || *c == b'_');
                let function = str::from_utf8(name).ok().filter(|_| is_identifier)?.into();
                Self::Enter { function, object }
            }
            Tag::Return => Self::Return(Return::try_read_from_bytes(bytes).ok()?),
            Tag::Wqe => Self::Wqe(Wqe::try_read_from_bytes(bytes).ok()?),
            Tag::Cqe => Self::Cqe(Cqe::read_from_bytes(bytes).ok()?),
            Tag::Polls => Self::Polls(Polls::read_from_bytes(bytes).ok()?),
            Tag::Note => Self::Note(postcard::from_bytes(bytes).ok()?),
        })
    }
}

#[derive(Clone, Copy, Debug, IntoBytes, TryFromBytes, Immutable)]
#[repr(C)]
pub struct Return {
    pub value: u64,
    pub kind: ValueKind,
    /// This is 0 if the call succeeded.
    pub errno: i32,
}

#[derive(Clone, Copy, Debug, IntoBytes, TryFromBytes, Immutable)]
#[repr(u32)]
pub enum ValueKind {
    Void,
    Signed,
    Unsigned,
    Object,
    Address,
}

/// What a work request does.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, IntoBytes, TryFromBytes, Immutable,
)]
#[repr(u8)]
pub enum Opcode {
    Send,
    SendWithImmediate,
    SendWithInvalidate,
    Write,
    WriteWithImmediate,
    Read,
    CompareSwap,
    FetchAdd,
    AtomicWrite,
    Flush,
    Bind,
    LocalInvalidate,
    #[default]
    Receive,
}

impl Opcode {
    /// Whether the request takes a receive at its responder.
    pub fn takes_receive(self) -> bool {
        use Opcode::*;
        matches!(
            self,
            Send | SendWithImmediate | SendWithInvalidate | WriteWithImmediate
        )
    }

    /// Whether the responder answers with data.
    pub fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether the request names a place in the responder's memory.
    pub fn is_one_sided(self) -> bool {
        use Opcode::*;
        self.fetches() || matches!(self, Write | WriteWithImmediate | AtomicWrite | Flush)
    }
}

/// A request or a receive. Members that its opcode does not use are zero.
#[derive(Clone, Copy, Debug, Default, IntoBytes, TryFromBytes, Immutable)]
#[repr(C)]
pub struct Wqe {
    pub id: u64,
    /// The total length of its list.
    pub len: u64,
    pub(super) queue: u64,
    pub(super) ah: u64,
    /// The address of the first entry of its list.
    pub(super) address: u64,
    pub(super) remote_address: u64,
    pub(super) operands: [u64; 2],
    pub(super) qpn: u32,
    pub(super) lkey: u32,
    pub(super) rkey: u32,
    /// Immediate data in network byte order, or the key to invalidate.
    pub(super) immediate: u32,
    /// The QP of a datagram, or an XRC SRQ.
    pub(super) destination: u32,
    pub(super) sges: u16,
    pub opcode: Opcode,
    /// The bits of `enum ibv_send_flags`.
    pub(super) flags: u8,
}

impl Wqe {
    pub const SIGNALED: u8 = 1 << 1;
    pub const INLINE: u8 = 1 << 3;
}

#[derive(Clone, Copy, Debug, IntoBytes, FromBytes, Immutable)]
#[repr(C)]
pub struct Cqe {
    pub id: u64,
    pub(super) cq: u64,
    pub len: u32,
    pub(super) immediate: u32,
    pub(super) qpn: u32,
    pub(super) source: u32,
    pub(super) vendor_error: u32,
    /// The value of `enum ibv_wc_status`.
    pub status: u16,
    pub(super) opcode: u8,
    pub(super) flags: u8,
}

/// Polls in a row that found nothing.
#[derive(Clone, Copy, Debug, Default, IntoBytes, FromBytes, Immutable)]
#[repr(C)]
pub struct Polls {
    pub count: u64,
    /// When the first began, and when the last ended.
    pub start: u64,
    pub end: u64,
    /// The time spent inside them.
    pub inside: u64,
    /// The first two CQs that were polled. The second may be 0.
    pub cqs: [u64; 2],
    pub flags: u64,
}

impl Polls {
    /// The first poll was `ibv_start_poll`.
    pub const EXTENDED: u64 = 1;
    /// More CQs were polled than `cqs` holds.
    pub const MORE_CQS: u64 = 1 << 1;
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Note {
    /// A thread takes the ring over.
    Thread {
        id: u32,
        name: String,
    },
    ThreadEnded,
    /// Records have been dropped at this point.
    Gap,
    /// The call's arguments as C passes them.
    Arguments(Vec<Field>),
    /// What the call's structures and flags hold.
    Decoded(Vec<Field>),
    /// What the library has filled in.
    Results(Vec<Field>),
    /// Why the call fails.
    Cause(String),
    Created {
        object: u64,
        name: String,
        role: Role,
    },
    /// The addresses of a device that has been opened.
    Opened(Vec<Address>),
    Destroyed(u64),
    Modified {
        qp: u64,
        state: Option<u32>,
        peer: Option<(u32, Address)>,
    },
    /// The last `count` requests of the call were not posted.
    Withdrawn {
        count: usize,
    },
    /// The program takes a completion event, an asynchronous event or a CM event.
    Event {
        name: String,
        object: u64,
        fields: Vec<Field>,
    },
}

/// What matters of an object for following requests.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Role {
    Qp {
        qpn: u32,
        is_reliable: bool,
        signals_all: bool,
        send_cq: u64,
        srq: Option<u64>,
    },
    AddressHandle(Address),
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Address {
    Gid([u8; 16]),
    Lid(u16),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Field {
    pub name: Cow<'static, str>,
    pub value: FieldValue,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FieldValue {
    Text(String),
    /// The command replaces the address by the object's name.
    Object(u64),
}
