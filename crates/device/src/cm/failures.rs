//! Logs the cause of each connection that is rejected or fails. A program gets only a number.

use std::fmt::Display;
use std::net::SocketAddr;

use softverbs_model::{Mtu, QpType};
use softverbs_os::log;
use softverbs_roce::cm::{CmProtocolEvent, RejectReason, SidrStatus};

use super::Manager;
use super::id::{IdStage, IdState, Ownership};

/// Why a request does not reach a program.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum NotDelivered {
    #[error("it is not for a service of the RDMA CM")]
    OtherService,
    #[error("nothing listens on that address and port, in its port space")]
    NoListener,
    #[error("the listener is bound to a loopback address, which other hosts cannot reach")]
    PrivateListener,
    #[error("the address is not one of the device's interface: see --netdev")]
    OtherInterface,
    #[error("the listener is for {0} QPs, and the request is for another type")]
    Transport(QpType),
    #[error(
        "its path MTU is invalid, or is above this port's {0}: give both hosts' interfaces the same MTU"
    )]
    Mtu(Mtu),
    #[error("its addresses or its path are not those of its sender")]
    Addresses,
    #[error("this process is out of memory")]
    NoMemory,
    /// As in Linux, the request is dropped, so that one of its retries gets in.
    #[error("the listener's backlog is full, so it must wait for its retry")]
    BacklogFull,
}

impl NotDelivered {
    /// The reason in the REJ, unless it is the one for a service that does not exist.
    pub(super) fn reason(self) -> Option<RejectReason> {
        match self {
            Self::Transport(_) => Some(RejectReason::INVALID_TRANSPORT),
            Self::Mtu(_) => Some(RejectReason::INVALID_MTU),
            Self::Addresses => Some(RejectReason::INVALID_GID),
            Self::NoMemory => Some(RejectReason::NO_RESOURCES),
            _ => None,
        }
    }
}

fn rejection(reason: RejectReason) -> &'static str {
    match reason {
        RejectReason::NO_RESOURCES => "the peer is out of memory",
        RejectReason::TIMEOUT => "the peer gave up waiting for an answer, or has ended",
        RejectReason::INVALID_COMM_ID => "the peer no longer knows the connection",
        RejectReason::INVALID_SERVICE_ID => NO_LISTENER,
        RejectReason::INVALID_TRANSPORT => "the listener is for another type of QP",
        RejectReason::STALE_CONNECTION => "the QP is still part of an earlier connection",
        RejectReason::INVALID_GID => "the peer does not accept the addresses of the path",
        RejectReason::INVALID_MTU => "the path MTU is above what the peer's port carries",
        RejectReason::CONSUMER => REFUSED,
        RejectReason::VENDOR_OPTION => "the peer's program called rdma_reject_ece",
        _ => "the InfiniBand specification lists the reasons in section 12.6.7.2",
    }
}

const NO_LISTENER: &str = "nothing listens on that address and port, in this port space and fabric";
const REFUSED: &str = "the peer's program called rdma_reject, destroyed its id or has ended";

impl Manager {
    /// Logs why this process turns a request away.
    pub(super) fn log_denial(&self, denial: NotDelivered, ends: Option<[SocketAddr; 2]>) {
        let ends = ends.map(|[from, to]| format!(" from {from} to {to}"));
        let verb = if matches!(denial, NotDelivered::BacklogFull) {
            "dropped"
        } else {
            "rejected"
        };
        let text = format_args!(
            "a connection request{} is {verb}: {denial}",
            ends.unwrap_or_default()
        );
        self.links
            .device
            .log()
            .warn(log::kind(("denial", std::mem::discriminant(&denial))), text);
    }

    /// Logs `happened` if it is a failure. Call this before the entry's stage changes.
    pub(super) fn log_failure(&self, entry: &IdState, happened: &CmProtocolEvent) {
        let is_disconnected = matches!(entry.stage, IdStage::Disconnected(_));
        let (event, status, cause): (_, i32, &dyn Display) = match happened {
            _ if is_disconnected || entry.ownership != Ownership::Owned => return,
            CmProtocolEvent::Rejected(reason, _) => {
                ("REJECTED", reason.0.into(), &rejection(*reason))
            }
            CmProtocolEvent::TimedOut => (
                "UNREACHABLE",
                -libc::ETIMEDOUT,
                &format_args!(
                    "the peer has not answered: its program did not accept or confirm in time, no RDMA program \
                 runs on its host, or UDP port {} does not get through",
                    self.links.device.adapter.settings.udp_port.get()
                ),
            ),
            CmProtocolEvent::DisconnectTimedOut => (
                "DISCONNECTED",
                -libc::ETIMEDOUT,
                &"the peer has not answered, or has not called rdma_disconnect",
            ),
            CmProtocolEvent::LookupAnswered(reply) if reply.status != SidrStatus::FOUND => {
                let cause = if reply.status == SidrStatus::UNSUPPORTED {
                    &NO_LISTENER
                } else {
                    &REFUSED
                };
                ("UNREACHABLE", reply.status.0.into(), cause)
            }
            _ => return,
        };
        let peer = entry
            .ends
            .destination
            .map(|peer| format!(" for the connection with {peer}"));
        let text = format_args!(
            "RDMA_CM_EVENT_{event} with status {status}{}: {cause}",
            peer.unwrap_or_default()
        );
        self.links
            .device
            .log()
            .warn(log::kind((event, status)), text);
    }
}
