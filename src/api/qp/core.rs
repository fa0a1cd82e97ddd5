//! The part of a QP that the connection manager and its CQ may hold too: the C object, and its state.

use std::ffi::c_int;
use std::net::Ipv6Addr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};

use super::builder::Options;
use crate::api::cq::Seat;
use crate::api::monitor::Watched;
use crate::api::sys::{Owned, done};
use crate::api::watch::{Deadline, Watch};
use crate::api::{EventKind, ObjectId, Port, ProtectionDomain, Result, Subject, srq};
use softverbs_abi::*;
use softverbs_model::{AttributeMask, QpState};

/// The state of a [`QueuePair`](crate::QueuePair).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QueuePairState {
    /// It takes receives, and has no peer yet.
    Unconnected,
    /// It sends and receives.
    Ready,
    /// A request has failed, or it was disconnected. It flushes what is posted to it.
    Failed,
}

pub struct Parents {
    pub sends: Seat,
    pub receives: Seat,
    pub srq: Option<Arc<srq::Core>>,
    pub pd: ProtectionDomain,
}

pub struct Core {
    raw: Owned<ibv_qp, Parents>,
    pub id: ObjectId,
    pub number: u32,
    pub options: Options,
    pub port: Port,
    /// The first that it sends.
    pub psn: u32,
    gid: OnceLock<(u8, Ipv6Addr)>,
    /// It has been ready to send, or has failed.
    takes_requests: AtomicBool,
    has_last_receive: Watch<bool>,
}

impl Core {
    pub(super) fn new(
        id: ObjectId,
        raw: Owned<ibv_qp, Parents>,
        options: Options,
        port: Port,
    ) -> Arc<Self> {
        let core = Arc::new(Self {
            // SAFETY: the QP is live.
            number: unsafe { (*raw.as_ptr()).qp_num },
            id,
            raw,
            options,
            port,
            psn: softverbs_os::random() as u32 & 0xff_ffff,
            gid: OnceLock::new(),
            takes_requests: AtomicBool::new(false),
            has_last_receive: Watch::new(false),
        });
        core.pd().device().monitor().watch(core.as_ptr(), &core);
        core
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut ibv_qp {
        self.raw.as_ptr()
    }

    #[inline]
    pub fn pd(&self) -> &ProtectionDomain {
        &self.raw.parents().pd
    }

    pub fn seats(&self) -> [&Seat; 2] {
        [&self.raw.parents().sends, &self.raw.parents().receives]
    }

    pub fn has_srq(&self) -> bool {
        self.raw.parents().srq.is_some()
    }

    #[inline]
    pub fn takes_requests(&self) -> bool {
        self.takes_requests.load(Acquire)
    }

    pub fn has_last_receive(&self) -> bool {
        *self.has_last_receive.lock()
    }

    pub fn wait_for_last_receive(&self, deadline: Deadline) -> Result<()> {
        self.has_last_receive
            .wait(deadline, |has| has.then_some(()))
    }

    /// The GID that it sends from, and its index.
    pub fn gid(&self) -> Result<(u8, Ipv6Addr)> {
        if let Some(gid) = self.gid.get() {
            return Ok(*gid);
        }
        let gid = self
            .port
            .gid(self.pd().device().context(), self.options.gid_index)?;
        Ok(*self.gid.get_or_init(|| gid))
    }

    /// Moves it to `state`, with the attributes that `mask` names.
    pub fn enter(&self, state: QpState, mut attr: ibv_qp_attr, mask: AttributeMask) -> Result<()> {
        attr.qp_state = state as u32;
        let (verbs, mask) = (self.pd().device().verbs(), mask | AttributeMask::STATE);
        // SAFETY: the QP is live.
        let result =
            unsafe { (verbs.ibv_modify_qp)(self.as_ptr(), &mut attr, mask.bits() as c_int) };
        done("ibv_modify_qp", result)?;
        if matches!(state, QpState::Rts | QpState::Error) {
            self.takes_requests.store(true, Release);
        }
        Ok(())
    }

    /// Moves it to ERR, which flushes it.
    pub fn fail(&self) -> Result<()> {
        self.enter(QpState::Error, Zero::ZERO, AttributeMask::empty())
    }

    pub fn state(&self) -> Result<QueuePairState> {
        let (mut attr, mut init) = (ibv_qp_attr::ZERO, ibv_qp_init_attr::ZERO);
        let (verbs, mask) = (
            self.pd().device().verbs(),
            AttributeMask::STATE.bits() as c_int,
        );
        // SAFETY: the QP is live, and there is room for the results.
        done("ibv_query_qp", unsafe {
            (verbs.ibv_query_qp)(self.as_ptr(), &mut attr, mask, &mut init)
        })?;
        Ok(match QpState::try_from(attr.qp_state) {
            Ok(QpState::Reset | QpState::Init | QpState::Rtr) => QueuePairState::Unconnected,
            Ok(QpState::Rts | QpState::Sqd) => QueuePairState::Ready,
            Ok(QpState::Sqe | QpState::Error) | Err(_) => QueuePairState::Failed,
        })
    }
}

impl Watched for Core {
    fn subject(&self) -> Subject {
        Subject::QueuePair(self.id)
    }

    fn notice(&self, kind: EventKind) {
        if kind == EventKind::LastReceive {
            self.has_last_receive.update(|has| *has = true);
            self.raw.parents().receives.cq.remind();
        }
    }
}
