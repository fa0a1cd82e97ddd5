//! Making a queue pair.

use std::fmt;
use std::marker::PhantomData;
use std::mem::offset_of;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::core::Parents;
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use super::{Core, QueuePair};
use crate::abi::*;
use crate::api::memory::Scratch;
use crate::api::port::mtu_code;
use crate::api::sys::{Owned, made};
use crate::api::transport::{Connected, Rc, Transport, Ud};
use crate::api::{CompletionQueue, Error, Port, ProtectionDomain, Result, SharedReceiveQueue};
use crate::api::{cq, srq};
use crate::model::{Access, AttributeMask, QpState, timers};
use crate::os::lock;

/// The inline room of a QP that asks for none in particular.
const USUAL_INLINE: u32 = 64;

/// The options of a [`QueuePair`]. One builder can make any number of them.
///
/// [`build`](Self::build) refuses a value that is beyond the device, with an
/// [`Error::Limit`] that has the name of the method that set it.
#[derive(Clone)]
#[must_use]
pub struct QueuePairBuilder<T: Transport = Rc> {
    pd: ProtectionDomain,
    send_cq: Arc<cq::Core>,
    receive_cq: Arc<cq::Core>,
    srq: Option<Arc<srq::Core>>,
    options: Options,
    transport: PhantomData<T>,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub send_depth: u32,
    pub receive_depth: u32,
    pub segments: u32,
    pub inline: Option<u32>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    pub traffic_class: u8,
    pub service_level: u8,
    pub mtu: Option<u32>,
    pub qkey: u32,
    pub ack_timeout: Option<u8>,
    pub retries: u8,
    pub rnr_retries: Option<u8>,
    pub rnr_delay: u8,
    pub read_depth: Option<u8>,
    pub has_placement: bool,
}

impl<T: Transport> QueuePairBuilder<T> {
    pub(super) fn new(pd: &ProtectionDomain, cq: &CompletionQueue) -> Self {
        Self {
            pd: pd.clone(),
            send_cq: Arc::clone(cq.core()),
            receive_cq: Arc::clone(cq.core()),
            srq: None,
            options: Options {
                send_depth: 64,
                receive_depth: 64,
                segments: 1,
                inline: None,
                port: None,
                gid_index: None,
                traffic_class: 0,
                service_level: 0,
                mtu: None,
                qkey: 0x1111_1111,
                ack_timeout: None,
                retries: 7,
                rnr_retries: None,
                rnr_delay: 12,
                read_depth: None,
                has_placement: false,
            },
            transport: PhantomData,
        }
    }

    /// How many requests it can have in flight, 64 by default.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.options.send_depth = depth;
        self
    }

    /// How many receives it can hold, 64 by default.
    pub fn receive_depth(mut self, depth: u32) -> Self {
        self.options.receive_depth = depth;
        self
    }

    /// How many buffers a request or a receive can have, 1 by default.
    pub fn segments(mut self, segments: u32) -> Self {
        self.options.segments = segments;
        self
    }

    /// How many bytes of inline data a request must be able to have. By default that is 64, or
    /// what the device has if that is less.
    pub fn inline(mut self, bytes: u32) -> Self {
        self.options.inline = Some(bytes);
        self
    }

    /// Lets its receives complete in `cq`, apart from its requests.
    pub fn receive_completions(mut self, cq: &CompletionQueue) -> Self {
        self.receive_cq = Arc::clone(cq.core());
        self
    }

    /// Lets it receive from `srq`, and have no receive queue of its own.
    pub fn shared_receives(mut self, srq: &SharedReceiveQueue<T>) -> Self {
        self.srq = Some(Arc::clone(srq.core()));
        self
    }

    /// Its port, by default the first active one. A connection by address takes the address's.
    pub fn port(mut self, number: u8) -> Self {
        self.options.port = Some(number);
        self
    }

    /// The entry of the port's GID table that it sends from. By default that is the first of
    /// RoCEv2 with an IPv4 address, or else the next best. A connection by address takes the
    /// address's.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.options.gid_index = Some(index);
        self
    }

    /// The traffic class of its packets, which on RoCE is the IP header's TOS byte. A connection
    /// by address has that of the end that called.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.options.traffic_class = class;
        self
    }

    /// The service level of its packets, from 0 to 15. A connection by address takes its route's.
    pub fn service_level(mut self, level: u8) -> Self {
        self.options.service_level = level;
        self
    }

    /// Makes one.
    pub fn build(&self) -> Result<QueuePair<T>> {
        let (options, port) = self.check()?;
        let (send_seat, send_writer) = self.send_cq.seat_queue(options.send_depth)?;
        let (receive_seat, receive_writer) = match &self.srq {
            Some(srq) => (self.receive_cq.seat_shared(srq)?, None),
            None => {
                let (seat, writer) = self.receive_cq.seat_queue(options.receive_depth)?;
                if T::IS_DATAGRAM {
                    let headers = Scratch::new(&self.pd, writer.ring().places())?;
                    writer.ring().headers.get_or_init(|| headers);
                }
                (seat, Some(writer))
            }
        };
        let (raw, max_inline) = self.create_with_inline()?;
        let (send_number, receive_number) = (send_seat.number, receive_seat.number);
        let parents = Parents {
            sends: send_seat,
            receives: receive_seat,
            srq: self.srq.clone(),
            pd: self.pd.clone(),
        };
        // SAFETY: it is new, and the seats keep its CQs.
        let raw = unsafe { Owned::new(raw, self.pd.device().verbs().ibv_destroy_qp, parents) };
        let core = Core::new(raw, options, port);
        for writer in receive_writer.iter().chain([&send_writer]) {
            writer.ring().queue_pair.store(core.id, Relaxed);
        }
        if !T::IS_RELIABLE {
            *lock(&send_writer.ring().unreliable) = Arc::downgrade(&core);
        }
        self.initialise(&core)?;
        if self.srq.is_some() {
            self.receive_cq.enrol(receive_number, &core)?;
        }
        let longest = if T::IS_DATAGRAM {
            port.mtu
        } else {
            port.max_message
        };
        Ok(QueuePair {
            link: None,
            sends: SendQueue::new(&core, send_writer, send_number, max_inline, longest),
            receives: receive_writer.map(|writer| ReceiveQueue::new(&core, writer, receive_number)),
            core,
            transport: PhantomData,
        })
    }

    /// The options with the device's defaults filled in, and the port.
    fn check(&self) -> Result<(Options, Port)> {
        let (device, mut options) = (self.pd.device(), self.options);
        let limits = device.limits();
        device.check_owns("the completion queue", self.send_cq.device())?;
        device.check_owns("receive_completions", self.receive_cq.device())?;
        match &self.srq {
            Some(srq) => self.pd.check_owns("shared_receives", srq.pd())?,
            None => {
                Error::check_positive("receive_depth", options.receive_depth, limits.queue_depth)?
            }
        }
        Error::check_positive("send_depth", options.send_depth, limits.queue_depth)?;
        let headers = u32::from(T::IS_DATAGRAM);
        Error::check_positive(
            "segments",
            options.segments,
            limits.segments.saturating_sub(headers),
        )?;
        Error::check("service_level", options.service_level, 15)?;
        Error::check("retries", options.retries, 7)?;
        Error::check("rnr_retries", options.rnr_retries.unwrap_or(0), 6)?;
        Error::check("qkey", options.qkey, u32::MAX >> 1)?;
        let read_depth = *options.read_depth.get_or_insert(limits.read_depth.min(16));
        Error::check("read_depth", read_depth, limits.read_depth)?;
        let port = match options.port {
            Some(number) => device.port(number)?,
            None => device.active_port().map_or_else(|| device.port(1), Ok)?,
        };
        if let Some(mtu) = options.mtu {
            mtu_code(mtu)?;
            Error::check("mtu", mtu, port.mtu)?;
        }
        if options.gid_index.is_some() {
            port.gid(device.context(), options.gid_index)?;
        }
        Ok((options, port))
    }

    /// No query tells how much inline data a device takes, so a refusal starts a search.
    fn create_with_inline(&self) -> Result<(NonNull<ibv_qp>, u32)> {
        let wanted = self.options.inline.unwrap_or(USUAL_INLINE);
        let refusal = match self.create(wanted) {
            Err(
                refusal @ Error::Call {
                    errno: libc::EINVAL,
                    ..
                },
            ) if wanted > 0 => refusal,
            created => return created,
        };
        let destroy = self.pd.device().verbs().ibv_destroy_qp;
        // SAFETY: the QP is new, and nothing else has it.
        let discard = |(qp, _): (NonNull<ibv_qp>, u32)| unsafe { destroy(qp.as_ptr()) };
        let fits = |inline| self.create(inline).map(discard).is_ok();
        if !fits(0) {
            return Err(refusal);
        }
        let (mut most, mut too_much) = (0, wanted);
        while too_much - most > 1 {
            let between = most + (too_much - most) / 2;
            *(if fits(between) {
                &mut most
            } else {
                &mut too_much
            }) = between;
        }
        Error::check("inline", self.options.inline.unwrap_or(0), most)?;
        self.create(most)
    }

    /// A QP, and the inline room that it got.
    fn create(&self, inline: u32) -> Result<(NonNull<ibv_qp>, u32)> {
        let (options, context) = (&self.options, self.pd.device().context());
        let own = u32::from(self.srq.is_none());
        let mut attr = ibv_qp_init_attr_ex {
            send_cq: self.send_cq.as_ptr(),
            recv_cq: self.receive_cq.as_ptr(),
            srq: self.srq.as_ref().map_or(null_mut(), |srq| srq.as_ptr()),
            cap: ibv_qp_cap {
                max_send_wr: options.send_depth,
                max_recv_wr: own * options.receive_depth,
                max_send_sge: options.segments,
                max_recv_sge: own * (options.segments + u32::from(T::IS_DATAGRAM)),
                max_inline_data: inline,
            },
            qp_type: T::TYPE,
            ..Zero::ZERO
        };
        // SAFETY: the objects are live. The plain attributes are the start of the extended ones,
        // and the table of extensions reaches as far as the function.
        let created = unsafe {
            if options.has_placement {
                attr.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
                attr.pd = self.pd.as_ptr();
                attr.send_ops_flags = IBV_QP_EX_WITH_ATOMIC_WRITE | IBV_QP_EX_WITH_FLUSH;
                let extensions = context.extensions(offset_of!(verbs_context, create_qp_ex));
                let lacking = Error::invalid("placement_operations", "are beyond this device");
                let create = extensions.and_then(|table| (*table).create_qp_ex);
                match made(
                    "ibv_create_qp_ex",
                    create.ok_or(lacking.clone())?(context.as_ptr(), &mut attr),
                ) {
                    Err(Error::Call {
                        errno: libc::EOPNOTSUPP,
                        ..
                    }) => Err(lacking),
                    created => created,
                }
            } else {
                let create = context.verbs.ibv_create_qp;
                made(
                    "ibv_create_qp",
                    create(self.pd.as_ptr(), (&raw mut attr).cast()),
                )
            }
        };
        Ok((created?, attr.cap.max_inline_data))
    }

    /// Takes it as far as it goes without a peer. What a peer may do is left to the regions.
    fn initialise(&self, core: &Core) -> Result<()> {
        let mut access = Access::REMOTE_WRITE;
        access.set(Access::REMOTE_READ, T::IS_RELIABLE);
        access.set(
            Access::REMOTE_ATOMIC,
            T::IS_RELIABLE && self.pd.device().limits().has_atomics,
        );
        access.set(Access::FLUSH_GLOBAL, self.options.has_placement);
        let attr = ibv_qp_attr {
            port_num: core.port.number,
            qp_access_flags: access.bits(),
            qkey: self.options.qkey,
            sq_psn: core.psn,
            ..Zero::ZERO
        };
        let place = AttributeMask::PKEY_INDEX | AttributeMask::PORT;
        if !T::IS_DATAGRAM {
            return core.enter(QpState::Init, attr, place | AttributeMask::ACCESS_FLAGS);
        }
        core.enter(QpState::Init, attr, place | AttributeMask::QKEY)?;
        core.enter(QpState::Rtr, attr, AttributeMask::empty())?;
        core.enter(QpState::Rts, attr, AttributeMask::SQ_PSN)
    }
}

impl<T: Connected> QueuePairBuilder<T> {
    /// The most bytes of payload in a packet, by default the port's. The two ends use the smaller
    /// of theirs. A connection by address takes its route's.
    pub fn mtu(mut self, bytes: u32) -> Self {
        self.options.mtu = Some(bytes);
        self
    }
}

impl QueuePairBuilder<Rc> {
    /// How long it waits for an acknowledgement before it sends again, rounded up to what the
    /// transport can express. By default that is 0.27 s, or for a connection by address its route's.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        let code = (1..31).find(|code| timers::ack_timeout(*code) >= Some(timeout));
        self.options.ack_timeout = Some(code.unwrap_or(31));
        self
    }

    /// How often it sends again when no acknowledgement comes: at most 7, which is the default.
    pub fn retries(mut self, retries: u8) -> Self {
        self.options.retries = retries;
        self
    }

    /// How often it sends again when the peer has no receive: at most 6. By default it never
    /// gives up.
    pub fn rnr_retries(mut self, retries: u8) -> Self {
        self.options.rnr_retries = Some(retries);
        self
    }

    /// How long the peer is to wait when it finds no receive here, rounded up to what the transport
    /// can express. By default that is 0.64 ms, and it is at most 655 ms.
    pub fn rnr_delay(mut self, delay: Duration) -> Self {
        let code = (1..32).find(|code| timers::rnr_delay(*code) >= delay);
        self.options.rnr_delay = code.unwrap_or(0);
        self
    }

    /// How many reads and atomics may be in progress in each direction: by default 16, or what the
    /// device has if that is less. The two ends use the smaller of theirs.
    pub fn read_depth(mut self, depth: u8) -> Self {
        self.options.read_depth = Some(depth);
        self
    }

    /// Lets it make and serve [atomic writes](crate::Request::atomic_write) and
    /// [flushes](crate::Request::flush), which few adapters have.
    pub fn placement_operations(mut self) -> Self {
        self.options.has_placement = true;
        self
    }
}

impl QueuePairBuilder<Ud> {
    /// The key that datagrams must have to be received, below 2³¹. By default it is `0x1111_1111`.
    pub fn qkey(mut self, qkey: u32) -> Self {
        self.options.qkey = qkey;
        self
    }
}

impl Options {
    /// The attributes of the transport's timers. `ack_timeout` is for a QP that has chosen none.
    pub fn with_timers(&self, attr: ibv_qp_attr, ack_timeout: u8) -> ibv_qp_attr {
        const FOR_EVER: u8 = 7;
        ibv_qp_attr {
            timeout: self.ack_timeout.unwrap_or(ack_timeout),
            retry_cnt: self.retries,
            rnr_retry: self.rnr_retries.unwrap_or(FOR_EVER),
            min_rnr_timer: self.rnr_delay,
            ..attr
        }
    }
}

impl<T: Transport> fmt::Debug for QueuePairBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueuePairBuilder")
            .field(&self.options)
            .finish()
    }
}
