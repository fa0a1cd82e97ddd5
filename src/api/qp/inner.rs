//! The state that a QP shares with its CQs and its CM connection: the C object, and its
//! transitions.

use std::ffi::c_int;
use std::net::Ipv6Addr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock};

use super::builder::QpOptions;
use crate::api::cq::Membership;
use crate::api::monitor::EventTarget;
use crate::api::sys::{Owned, check_status};
use crate::api::watch::{Deadline, Watch};
use crate::api::{Error, EventKind, ObjectId, Port, ProtectionDomain, Result, Subject, srq};
use softverbs_abi::*;
use softverbs_model::{AttributeMask, QpState};
use softverbs_os::lock;

/// The state of a [`QueuePair`](crate::QueuePair).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QueuePairState {
    /// The queue pair has no peer yet. Receives can be posted.
    Unconnected,
    /// The queue pair can send and receive (RTS).
    Ready,
    /// A request has failed, or the queue pair was disconnected. It flushes all work that is
    /// posted.
    Failed,
}

pub struct QpParents {
    pub sends: Membership,
    pub receives: Membership,
    pub srq: Option<Arc<srq::SrqInner>>,
    pub pd: ProtectionDomain,
}

pub struct QpInner {
    raw: Owned<ibv_qp, QpParents>,
    pub id: ObjectId,
    pub number: u32,
    pub options: QpOptions,
    pub port: Port,
    /// The PSN of the first packet that the QP sends.
    pub psn: u32,
    gid: OnceLock<(u8, Ipv6Addr)>,
    /// Whether the QP has reached RTS or ERR, the states in which a send may be posted.
    accepts_requests: AtomicBool,
    last_wqe_reached: Watch<bool>,
    events: Mutex<QpEvents>,
}

#[derive(Default)]
struct QpEvents {
    /// The first asynchronous event that reported the QP's failure.
    failure: Option<EventKind>,
    /// Whether a driver polls the send CQ, and must be woken for events.
    is_driven: bool,
}

impl QpInner {
    pub(super) fn new(
        id: ObjectId,
        raw: Owned<ibv_qp, QpParents>,
        options: QpOptions,
        port: Port,
    ) -> Arc<Self> {
        let inner = Arc::new(Self {
            // SAFETY: the QP is live.
            number: unsafe { (*raw.as_ptr()).qp_num },
            id,
            raw,
            options,
            port,
            psn: softverbs_os::random() as u32 & 0xff_ffff,
            gid: OnceLock::new(),
            accepts_requests: AtomicBool::new(false),
            last_wqe_reached: Watch::new(false),
            events: Mutex::default(),
        });
        inner.pd().device().monitor().watch(inner.as_ptr(), &inner);
        inner
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut ibv_qp {
        self.raw.as_ptr()
    }

    #[inline]
    pub fn pd(&self) -> &ProtectionDomain {
        &self.raw.parents().pd
    }

    pub fn memberships(&self) -> [&Membership; 2] {
        [&self.raw.parents().sends, &self.raw.parents().receives]
    }

    pub fn has_srq(&self) -> bool {
        self.raw.parents().srq.is_some()
    }

    #[inline]
    pub fn accepts_requests(&self) -> bool {
        self.accepts_requests.load(Acquire)
    }

    pub fn last_wqe_reached(&self) -> bool {
        *self.last_wqe_reached.lock()
    }

    pub fn wait_for_last_wqe(&self, deadline: Deadline) -> Result<()> {
        self.last_wqe_reached
            .wait(deadline, |has| has.then_some(()))
    }

    /// From now on, each event of the QP or its CM connection makes the send CQ readable.
    pub fn set_driven(&self) {
        lock(&self.events).is_driven = true;
    }

    pub fn wake_driver(&self) {
        if lock(&self.events).is_driven {
            self.raw.parents().sends.cq.wake();
        }
    }

    /// The failure of the device or of the QP, if an asynchronous event has reported one.
    pub fn failure(&self) -> Option<Error> {
        let device = self.pd().device().monitor().check_device().err();
        device.or(lock(&self.events)
            .failure
            .map(|event| Error::QueuePairFailed { event }))
    }

    /// Returns the index and the value of the source GID.
    pub fn gid(&self) -> Result<(u8, Ipv6Addr)> {
        if let Some(gid) = self.gid.get() {
            return Ok(*gid);
        }
        let gid = self
            .port
            .gid(self.pd().device().context(), self.options.gid_index)?;
        Ok(*self.gid.get_or_init(|| gid))
    }

    /// Moves the QP to `state`, with the attributes that `mask` names.
    pub fn enter(&self, state: QpState, mut attr: ibv_qp_attr, mask: AttributeMask) -> Result<()> {
        attr.qp_state = state as u32;
        let (verbs, mask) = (self.pd().device().verbs(), mask | AttributeMask::STATE);
        // SAFETY: the QP is live, and `attr` is a valid structure.
        let result =
            unsafe { (verbs.ibv_modify_qp)(self.as_ptr(), &mut attr, mask.bits() as c_int) };
        check_status("ibv_modify_qp", result)?;
        if matches!(state, QpState::Rts | QpState::Error) {
            self.accepts_requests.store(true, Release);
        }
        Ok(())
    }

    /// Moves the QP to ERR, which flushes its queues.
    pub fn fail(&self) -> Result<()> {
        self.enter(QpState::Error, Zero::ZERO, AttributeMask::empty())
    }

    pub fn state(&self) -> Result<QueuePairState> {
        let (mut attr, mut init) = (ibv_qp_attr::ZERO, ibv_qp_init_attr::ZERO);
        let (verbs, mask) = (
            self.pd().device().verbs(),
            AttributeMask::STATE.bits() as c_int,
        );
        // SAFETY: the QP is live, and `attr` and `init` are writable.
        check_status("ibv_query_qp", unsafe {
            (verbs.ibv_query_qp)(self.as_ptr(), &mut attr, mask, &mut init)
        })?;
        Ok(match QpState::try_from(attr.qp_state) {
            Ok(QpState::Reset | QpState::Init | QpState::Rtr) => QueuePairState::Unconnected,
            Ok(QpState::Rts | QpState::Sqd) => QueuePairState::Ready,
            Ok(QpState::Sqe | QpState::Error) | Err(_) => QueuePairState::Failed,
        })
    }
}

impl EventTarget for QpInner {
    fn subject(&self) -> Subject {
        Subject::QueuePair(self.id)
    }

    fn on_event(&self, kind: EventKind) {
        match kind {
            EventKind::LastReceive => {
                self.last_wqe_reached.update(|has| *has = true);
                self.raw.parents().receives.cq.wake_if_draining();
            }
            EventKind::QueuePairFatal | EventKind::RequestError | EventKind::AccessError => {
                lock(&self.events).failure.get_or_insert(kind);
                self.wake_driver();
            }
            EventKind::DeviceFatal => self.wake_driver(),
            _ => {}
        }
    }
}
