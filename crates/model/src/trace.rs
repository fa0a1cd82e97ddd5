//! A program's calls and their outcomes, as a stream that says nothing of how the device works.

use super::injection::FaultEffect;
use super::transition::QpChange;
use super::{
    Completion, CompletionError, Error, EventKind, Key, QpState, QpType, Qpn, Region, SendRequest,
    Sge,
};

pub const SHORT_MESSAGE: u64 = 4096;

/// An object, by the address that the program has for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Handle(pub usize);

impl Handle {
    pub const NULL: Self = Self(0);

    #[inline]
    pub fn non_null(self) -> Option<Self> {
        (self != Self::NULL).then_some(self)
    }

    #[inline]
    pub fn of<T>(pointer: *const T) -> Self {
        Self(pointer.addr())
    }
}

/// What an object was made as.
#[derive(Clone, Copy, Debug)]
pub enum ObjectKind {
    Context,
    Pd,
    Qp {
        qpn: Qpn,
        qp_type: QpType,
        signals_all: bool,
        receives: u32,
        srq: Option<Handle>,
    },
    Srq {
        depth: u32,
        /// The number and the CQ of an XRC SRQ.
        xrc: Option<(Qpn, Handle)>,
    },
    Region(Region),
    Other,
}

/// How pages left their addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum UnmapCause {
    Unmapped,
    MappedOver,
    Remapped,
    Discarded,
    Freed,
    Reallocated,
    Forked,
}

impl UnmapCause {
    pub fn from_number(number: u8) -> Option<Self> {
        use UnmapCause::*;
        let all = [
            Unmapped,
            MappedOver,
            Remapped,
            Discarded,
            Freed,
            Reallocated,
            Forked,
        ];
        all.into_iter().find(|how| *how as u8 == number)
    }

    pub fn verb(self) -> &'static str {
        match self {
            Self::Unmapped => "unmapped",
            Self::MappedOver => "mapped over",
            Self::Remapped => "remapped",
            Self::Discarded => "discarded",
            Self::Freed => "freed",
            Self::Reallocated => "reallocated",
            Self::Forked => "forked",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum TraceEvent<'a> {
    /// A region that is registered again is created again.
    Created {
        object: Handle,
        name: &'static str,
        shape: ObjectKind,
        /// The objects that it keeps from being destroyed, and its context.
        uses: &'a [Handle],
    },
    /// A call that may wait for acknowledgements begins.
    Destroying(Handle),
    Destroyed(Handle),
    /// The call in progress is about this object.
    CallTarget(Handle),
    /// A call fails.
    CallFailed {
        function: &'static str,
        error: &'a Error,
    },
    Modified {
        qpn: Qpn,
        change: &'a QpChange,
        to: QpState,
    },
    SrqModified {
        srq: Handle,
        depth: u32,
        limit: Option<u32>,
        /// Whether the adapter raises the limit's event.
        has_event: bool,
    },
    /// A fork has left the adapter on stale copies of these regions, and of all queues.
    Forked {
        regions: &'a [Handle],
    },
    /// A post to a QP or an SRQ that a fork has left stale begins.
    PostedStale(Handle),
    /// A send queue has taken a request, and not begun it. Inline data has no list.
    Posted {
        qpn: Qpn,
        request: &'a SendRequest,
        list: &'a [Sge],
        /// What the list holds, if that is sent and at most [`SHORT_MESSAGE`] long. Otherwise empty.
        bytes: &'a [u8],
    },
    /// A QP or an SRQ has taken a receive.
    ReceivePosted {
        queue: Handle,
        id: u64,
        list: &'a [Sge],
    },
    Polled {
        cq: Handle,
        completion: Completion,
    },
    /// A request ends with an error, or, on a UC or UD QP, is lost without one.
    Failed {
        request: PendingWqe<'a>,
        error: CompletionError,
    },
    /// A request has found no receive, and will be sent again.
    RnrRetry(PendingWqe<'a>),
    /// A responder is about to fail, so its program may soon be gone.
    ResponderFailing {
        qpn: Qpn,
        error: CompletionError,
    },
    /// A peer's request has reached memory that left QP `qpn`'s region after it was registered.
    StaleAccess {
        qpn: Qpn,
        rkey: Key,
        address: u64,
        len: u32,
        is_forked: bool,
    },
    Overrun {
        cq: Handle,
        depth: u32,
    },
    /// The user has asked for a fault, in this process or in another of the job.
    FaultArmed,
    /// A fault fires for the first time.
    FaultFired(FaultEffect),
    /// The thread blocks on a completion channel, until its next event of any kind.
    Sleeping(Handle),
    /// It wakes with an event of this CQ, or with none.
    Woken(Option<Handle>),
    /// The program takes an asynchronous event.
    AsyncEvent {
        object: Handle,
        kind: EventKind,
    },
    Acknowledged {
        object: Handle,
        events: u32,
        are_async: bool,
    },
}

/// One of the requests that a QP has not ended.
#[derive(Clone, Copy, Debug)]
pub struct PendingWqe<'a> {
    pub qpn: Qpn,
    pub request: &'a SendRequest,
    /// How many were posted after it.
    pub later: usize,
}

/// The state of a CQ, which no call reveals without changing it.
#[derive(Clone, Copy, Debug)]
pub struct CqStatus {
    pub completions: u32,
    /// How many of those are of receives.
    pub receives: u32,
    pub is_armed: bool,
    /// Whether it is armed for more than solicited completions.
    pub is_armed_for_all: bool,
}
