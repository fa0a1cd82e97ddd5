//! From the device's events to the program's. As in librdmacm, taking an event is also what moves the
//! id's QP.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::channel::CmChannel;
use super::library::Library;
use super::object::CmId;
use super::{multicast, qp_state};
use crate::address;
use softverbs_abi::*;
use softverbs_device::cm::{Delivery, Event, Id, Offer, Receipt, Target};
use softverbs_model::Result;
use softverbs_roce::cm::RejectReason;

#[repr(C)]
pub struct CmEvent {
    pub public: rdma_cm_event,
    pub library: Arc<Library>,
    _data: Vec<u8>,
    _receipt: Receipt,
}

/// An event's type, status and parameters, and the private data that those point to.
#[derive(Default)]
struct Report {
    kind: u32,
    status: c_int,
    param: rdma_cm_event_param,
    data: Vec<u8>,
}

impl Report {
    fn plain(kind: u32, status: c_int) -> Self {
        Self {
            kind,
            status,
            ..Self::default()
        }
    }

    /// The parameters of a datagram event begin as those of a connection do.
    fn with_data(kind: u32, status: c_int, data: Vec<u8>) -> Self {
        Self {
            status,
            ..Self::offer(
                kind,
                Offer {
                    data,
                    ..Offer::default()
                },
            )
        }
    }

    fn offer(kind: u32, offer: Offer) -> Self {
        let mut report = Self::plain(kind, 0);
        report.param.conn = rdma_conn_param {
            private_data: offer.data.as_ptr().cast(),
            private_data_len: offer.data.len() as u8,
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            flow_control: offer.flow_control.into(),
            retry_count: offer.retry_count,
            rnr_retry_count: offer.rnr_retry_count,
            srq: offer.srq.into(),
            qp_num: offer.qpn.get(),
        };
        Self {
            data: offer.data,
            ..report
        }
    }

    fn target(kind: u32, target: &Target, private_data: *const c_void, data: Vec<u8>) -> Self {
        let mut report = Self::plain(kind, 0);
        report.param.ud = rdma_ud_param {
            private_data,
            private_data_len: data.len() as u8,
            ah_attr: address::to_c(&target.address),
            qp_num: target.qpn.get(),
            qkey: target.qkey,
        };
        Self { data, ..report }
    }
}

/// The peer has accepted: readies the QP and confirms, unless the program has its own QP.
fn on_response(id: &CmId, offer: Offer) -> Report {
    id.private().remote_options = offer.vendor;
    if id.qp().get().is_null() {
        return Report::offer(RDMA_CM_EVENT_CONNECT_RESPONSE, offer);
    }
    let Err(error) = qp_state::make_ready(id, None).and_then(|()| id.id.establish()) else {
        return Report::offer(RDMA_CM_EVENT_ESTABLISHED, offer);
    };
    id.private().failed = true;
    // These can only fail if the peer or the QP is gone already.
    let _ = (
        id.id.reject(RejectReason::CONSUMER, &[]),
        qp_state::fail(id),
    );
    Report {
        status: -error.errno(),
        ..Report::offer(RDMA_CM_EVENT_CONNECT_ERROR, offer)
    }
}

/// Makes the program's side of an id that came with a request.
fn adopt(
    child: Id,
    listener: &CmId,
    channel: &CmChannel,
    offer: &Offer,
) -> Result<*mut rdma_cm_id> {
    let (context, ps, qp_type) = (
        listener.context().get(),
        listener.ps().get(),
        listener.qp_type().get(),
    );
    let child = CmId::new(child, channel, context, ps, qp_type);
    if listener.is_synchronous() {
        child.migrate(None)?;
    }
    let ends = child.id.ends()?;
    child.show_addresses(&ends);
    child.show_path(&ends);
    child.private().requested_depths = (offer.responder_resources, offer.initiator_depth);
    child.private().remote_options = offer.vendor;
    Ok(Box::into_raw(child).cast())
}

/// Does what an event calls for. Gives nothing for one that the program should not see.
fn handle(channel: &CmChannel, delivery: Delivery) -> Result<Option<Box<CmEvent>>> {
    let Delivery {
        event,
        tag,
        ends,
        child,
        receipt,
    } = delivery;
    // SAFETY: the tag is the address of the id, which cannot be freed while the receipt exists.
    let id = unsafe { CmId::from_c(std::ptr::with_exposed_provenance_mut(tag))? };
    let (subject, listen_id) = match (child, &event) {
        (Some(child), Event::Request(offer)) => (adopt(child, id, channel, offer)?, id.to_c()),
        _ => (id.to_c(), null_mut()),
    };
    let report = match event {
        Event::AddressResolved => {
            id.show_addresses(&ends);
            Report::plain(RDMA_CM_EVENT_ADDR_RESOLVED, 0)
        }
        Event::NoDevice => Report::plain(RDMA_CM_EVENT_ADDR_ERROR, -libc::ENODEV),
        Event::RouteResolved => {
            id.show_path(&ends);
            Report::plain(RDMA_CM_EVENT_ROUTE_RESOLVED, 0)
        }
        Event::Request(offer) => Report::offer(RDMA_CM_EVENT_CONNECT_REQUEST, offer),
        Event::Response(offer) => on_response(id, offer),
        Event::Established => Report::plain(RDMA_CM_EVENT_ESTABLISHED, 0),
        Event::Rejected(..) | Event::Disconnected { .. } if id.private().failed => return Ok(None),
        Event::Rejected(reason, data) => {
            // The event matters more than a QP that the program has spoilt.
            let _ = qp_state::fail(id);
            Report::with_data(RDMA_CM_EVENT_REJECTED, reason.0.into(), data)
        }
        Event::TimedOut => Report::plain(RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
        Event::Disconnected { timed_out } => Report::plain(
            RDMA_CM_EVENT_DISCONNECTED,
            if timed_out { -libc::ETIMEDOUT } else { 0 },
        ),
        Event::DeviceRemoved => Report::plain(RDMA_CM_EVENT_DEVICE_REMOVAL, 0),
        Event::TimeWaitOver => Report::plain(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
        Event::Found(target, data) => Report::target(
            RDMA_CM_EVENT_ESTABLISHED,
            &target,
            data.as_ptr().cast(),
            data,
        ),
        Event::NotFound(status, data) => {
            Report::with_data(RDMA_CM_EVENT_UNREACHABLE, status.0.into(), data)
        }
        Event::Joined(group, target) => {
            let Some((context, attached)) = multicast::attach(id, group, &target) else {
                return Ok(None);
            };
            let report = Report::target(RDMA_CM_EVENT_MULTICAST_JOIN, &target, context, Vec::new());
            match attached {
                Ok(()) => report,
                Err(error) => Report {
                    kind: RDMA_CM_EVENT_MULTICAST_ERROR,
                    status: -error.errno(),
                    ..report
                },
            }
        }
        Event::Posted {
            kind,
            status,
            argument,
        } => {
            let mut report = Report::plain(kind, status);
            report.param.arg = argument;
            report
        }
    };
    let Report {
        kind,
        status,
        param,
        data,
    } = report;
    Ok(Some(Box::new(CmEvent {
        public: rdma_cm_event {
            id: subject,
            listen_id,
            event: kind,
            status,
            param,
        },
        library: Arc::clone(&channel.library),
        _data: data,
        _receipt: receipt,
    })))
}

/// The channel's next event, if one waits.
pub fn take(channel: &CmChannel) -> Result<Option<Box<CmEvent>>> {
    while let Some(delivery) = channel.channel.take() {
        if let Some(event) = handle(channel, delivery)? {
            return Ok(Some(event));
        }
    }
    Ok(None)
}
