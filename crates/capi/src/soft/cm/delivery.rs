//! Turns the device's CM events into the program's. As in librdmacm, taking an event also changes the state
//! of the id's QP.

use std::net::IpAddr;
use std::ptr::null_mut;
use std::sync::Arc;

use super::objects::channel::CmaChannel;
use super::objects::event::CmaEvent;
use super::objects::id::CmaId;
use super::qp_state;
use crate::soft::verbs::{self, ah};
use crate::support::convention::check_errno;
use softverbs_abi::*;
use softverbs_device::cm::{Delivery, Event, Id, Offer, Target};
use softverbs_model::Result;
use softverbs_roce::cm::RejectReason;

/// An event's type, status and parameters, and the private data that those point to.
#[derive(Default)]
struct EventFields {
    kind: u32,
    status: c_int,
    param: rdma_cm_event_param,
    data: Vec<u8>,
}

impl EventFields {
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
        let mut fields = Self::plain(kind, 0);
        fields.param.conn = rdma_conn_param {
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
            ..fields
        }
    }

    fn target(kind: u32, target: &Target, private_data: *const c_void, data: Vec<u8>) -> Self {
        let mut fields = Self::plain(kind, 0);
        fields.param.ud = rdma_ud_param {
            private_data,
            private_data_len: data.len() as u8,
            ah_attr: ah::to_c(&target.address),
            qp_num: target.qpn.get(),
            qkey: target.qkey,
        };
        Self { data, ..fields }
    }
}

/// Handles the peer's acceptance: brings the QP to RTS and confirms, unless the program manages its QP
/// itself.
fn on_response(id: &CmaId, offer: Offer) -> EventFields {
    id.state().remote_options = offer.vendor;
    if id.qp().get().is_null() {
        return EventFields::offer(RDMA_CM_EVENT_CONNECT_RESPONSE, offer);
    }
    let Err(error) = qp_state::move_to_rts(id, None).and_then(|()| id.id.establish()) else {
        return EventFields::offer(RDMA_CM_EVENT_ESTABLISHED, offer);
    };
    id.state().failed = true;
    // These can only fail if the peer or the QP is gone already.
    let _ = (
        id.id.reject(RejectReason::CONSUMER, &[]),
        qp_state::move_to_error(id),
    );
    EventFields {
        status: -error.errno(),
        ..EventFields::offer(RDMA_CM_EVENT_CONNECT_ERROR, offer)
    }
}

/// Creates the `rdma_cm_id` for an id that a connection request has brought.
fn new_request_id(
    child: Id,
    listener: &CmaId,
    channel: &CmaChannel,
    offer: &Offer,
) -> Result<*mut rdma_cm_id> {
    let (context, ps, qp_type) = (
        listener.context().get(),
        listener.ps().get(),
        listener.qp_type().get(),
    );
    let child = CmaId::new(child, channel, context, ps, qp_type);
    if listener.is_synchronous() {
        child.migrate(None)?;
    }
    let ends = child.id.ends()?;
    child.publish_addresses(&ends);
    child.publish_path(&ends);
    child.state().requested_depths = (offer.responder_resources, offer.initiator_depth);
    child.state().remote_options = offer.vendor;
    Ok(Box::into_raw(child).cast())
}

/// Attaches the id's QP to a group that it has joined. Gives the join's context and the outcome,
/// unless the group has been left again.
fn attach_to_group(
    id: &CmaId,
    group: IpAddr,
    target: &Target,
) -> Option<(*mut c_void, Result<()>)> {
    let mut state = id.state();
    let mut memberships = state.memberships.iter_mut();
    let membership =
        memberships.find(|joined| joined.group == group && joined.attached.is_none())?;
    let (qp, ah_attr) = (id.qp().get(), ah::to_c(&target.address));
    if qp.is_null() || !membership.receives {
        return Some((membership.context, Ok(())));
    }
    // SAFETY: an id's QP is live.
    let outcome = check_errno(unsafe {
        (verbs::for_cm().ibv_attach_mcast)(qp, &ah_attr.grh.dgid, ah_attr.dlid)
    });
    membership.attached = outcome.is_ok().then_some((ah_attr.grh.dgid, ah_attr.dlid));
    Some((membership.context, outcome))
}

/// Acts on an event, and converts it. Returns `None` for one that the program should not see.
fn process_event(channel: &CmaChannel, delivery: Delivery) -> Result<Option<Box<CmaEvent>>> {
    let Delivery {
        event,
        tag,
        ends,
        child,
        receipt,
    } = delivery;
    // SAFETY: the tag is the address of the id, which cannot be freed while the receipt exists.
    let id = unsafe { CmaId::from_c(std::ptr::with_exposed_provenance_mut(tag))? };
    let (subject, listen_id) = match (child, &event) {
        (Some(child), Event::Request(offer)) => {
            (new_request_id(child, id, channel, offer)?, id.to_c())
        }
        _ => (id.to_c(), null_mut()),
    };
    let fields = match event {
        Event::AddressResolved => {
            id.publish_addresses(&ends);
            EventFields::plain(RDMA_CM_EVENT_ADDR_RESOLVED, 0)
        }
        Event::NoDevice => EventFields::plain(RDMA_CM_EVENT_ADDR_ERROR, -libc::ENODEV),
        Event::RouteResolved => {
            id.publish_path(&ends);
            EventFields::plain(RDMA_CM_EVENT_ROUTE_RESOLVED, 0)
        }
        Event::Request(offer) => EventFields::offer(RDMA_CM_EVENT_CONNECT_REQUEST, offer),
        Event::Response(offer) => on_response(id, offer),
        Event::Established => EventFields::plain(RDMA_CM_EVENT_ESTABLISHED, 0),
        Event::Rejected(..) | Event::Disconnected { .. } if id.state().failed => return Ok(None),
        Event::Rejected(reason, data) => {
            // The event is delivered even if the program has left the QP in a state that cannot be changed.
            let _ = qp_state::move_to_error(id);
            EventFields::with_data(RDMA_CM_EVENT_REJECTED, reason.0.into(), data)
        }
        Event::TimedOut => EventFields::plain(RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
        Event::Disconnected { timed_out } => EventFields::plain(
            RDMA_CM_EVENT_DISCONNECTED,
            if timed_out { -libc::ETIMEDOUT } else { 0 },
        ),
        Event::DeviceRemoved => EventFields::plain(RDMA_CM_EVENT_DEVICE_REMOVAL, 0),
        Event::TimeWaitOver => EventFields::plain(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
        Event::Found(target, data) => EventFields::target(
            RDMA_CM_EVENT_ESTABLISHED,
            &target,
            data.as_ptr().cast(),
            data,
        ),
        Event::NotFound(status, data) => {
            EventFields::with_data(RDMA_CM_EVENT_UNREACHABLE, status.0.into(), data)
        }
        Event::Joined(group, target) => {
            let Some((context, attached)) = attach_to_group(id, group, &target) else {
                return Ok(None);
            };
            let fields =
                EventFields::target(RDMA_CM_EVENT_MULTICAST_JOIN, &target, context, Vec::new());
            match attached {
                Ok(()) => fields,
                Err(error) => EventFields {
                    kind: RDMA_CM_EVENT_MULTICAST_ERROR,
                    status: -error.errno(),
                    ..fields
                },
            }
        }
        Event::Posted {
            kind,
            status,
            argument,
        } => {
            let mut fields = EventFields::plain(kind, status);
            fields.param.arg = argument;
            fields
        }
    };
    let EventFields {
        kind,
        status,
        param,
        data,
    } = fields;
    Ok(Some(Box::new(CmaEvent {
        public: rdma_cm_event {
            id: subject,
            listen_id,
            event: kind,
            status,
            param,
        },
        cma_device: Arc::clone(&channel.cma_device),
        _data: data,
        _receipt: receipt,
    })))
}

/// The channel's next event, if one waits.
pub fn next_event(channel: &CmaChannel) -> Result<Option<Box<CmaEvent>>> {
    while let Some(delivery) = channel.channel.take() {
        if let Some(event) = process_event(channel, delivery)? {
            return Ok(Some(event));
        }
    }
    Ok(None)
}
