//! The options of a queue pair.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use crate::api::transport::{Connected, Rc, Transport, Ud};
use crate::api::{CompletionQueue, ProtectionDomain, SharedReceiveQueue, cq, srq};
use softverbs_abi::ibv_qp_attr;
use softverbs_model::timers;

/// The options of a [`QueuePair`](crate::QueuePair). One builder can create any number of queue
/// pairs.
///
/// [`build`](Self::build) refuses a value that exceeds the device's limits. Its
/// [`Error::Limit`](crate::Error::Limit) names the method that set the value.
#[derive(Clone)]
#[must_use]
pub struct QueuePairBuilder<T: Transport = Rc> {
    pub(super) pd: ProtectionDomain,
    pub(super) send_cq: Arc<cq::CqInner>,
    pub(super) receive_cq: Arc<cq::CqInner>,
    pub(super) srq: Option<Arc<srq::SrqInner>>,
    pub(super) options: QpOptions,
    transport: PhantomData<T>,
}

#[derive(Clone, Copy, Debug)]
pub struct QpOptions {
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
            send_cq: Arc::clone(cq.inner()),
            receive_cq: Arc::clone(cq.inner()),
            srq: None,
            options: QpOptions {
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

    /// How many requests the send queue can hold, 64 by default.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.options.send_depth = depth;
        self
    }

    /// How many receives the receive queue can hold, 64 by default.
    pub fn receive_depth(mut self, depth: u32) -> Self {
        self.options.receive_depth = depth;
        self
    }

    /// How many buffers a request or a receive can have, 1 by default.
    pub fn segments(mut self, segments: u32) -> Self {
        self.options.segments = segments;
        self
    }

    /// How many bytes of inline data a request must be able to carry. The default is 64, or the
    /// device's limit if that is less.
    pub fn inline(mut self, bytes: u32) -> Self {
        self.options.inline = Some(bytes);
        self
    }

    /// Makes receives complete in `cq`, separately from the send queue's requests.
    pub fn receive_completions(mut self, cq: &CompletionQueue) -> Self {
        self.receive_cq = Arc::clone(cq.inner());
        self
    }

    /// Makes the queue pair take its receives from `srq`. It then has no receive queue of its own.
    pub fn shared_receives(mut self, srq: &SharedReceiveQueue<T>) -> Self {
        self.srq = Some(Arc::clone(srq.inner()));
        self
    }

    /// The port, by default the first active one. A connection by address uses the address's port.
    pub fn port(mut self, number: u8) -> Self {
        self.options.port = Some(number);
        self
    }

    /// The index of the source GID in the port's table. The default is the first RoCEv2 GID with an
    /// IPv4 address, or else the next best. A connection by address uses the address's GID.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.options.gid_index = Some(index);
        self
    }

    /// The traffic class of the packets, which on RoCE is the IP header's TOS byte. A connection by
    /// address uses that of the end that connects.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.options.traffic_class = class;
        self
    }

    /// The service level of the packets, from 0 to 15. A connection by address uses that of its
    /// route.
    pub fn service_level(mut self, level: u8) -> Self {
        self.options.service_level = level;
        self
    }
}

impl<T: Connected> QueuePairBuilder<T> {
    /// The path MTU in bytes, by default the port's. The two ends use the smaller of their values.
    /// A connection by address uses that of its route.
    pub fn mtu(mut self, bytes: u32) -> Self {
        self.options.mtu = Some(bytes);
        self
    }
}

impl QueuePairBuilder<Rc> {
    /// How long to wait for an ACK before retransmitting, rounded up to a value that the transport
    /// can encode. The default is 0.27 s. A connection by address defaults to that of its route.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        let code = (1..31).find(|code| timers::ack_timeout(*code) >= Some(timeout));
        self.options.ack_timeout = Some(code.unwrap_or(31));
        self
    }

    /// How often to retransmit when no ACK comes: at most 7, which is the default.
    pub fn retries(mut self, retries: u8) -> Self {
        self.options.retries = retries;
        self
    }

    /// How often to retransmit when the peer has no receive posted (an RNR NAK): at most 6. By
    /// default there is no limit.
    pub fn rnr_retries(mut self, retries: u8) -> Self {
        self.options.rnr_retries = Some(retries);
        self
    }

    /// How long the peer must wait after it finds no receive posted here, rounded up to a value
    /// that the transport can encode. The default is 0.64 ms, and the maximum 655 ms.
    pub fn rnr_delay(mut self, delay: Duration) -> Self {
        let code = (1..32).find(|code| timers::rnr_delay(*code) >= delay);
        self.options.rnr_delay = code.unwrap_or(0);
        self
    }

    /// How many reads and atomics may be outstanding in each direction. The default is 16, or the
    /// device's limit if that is less. The two ends use the smaller of their values.
    pub fn read_depth(mut self, depth: u8) -> Self {
        self.options.read_depth = Some(depth);
        self
    }

    /// Lets the queue pair post and serve [atomic writes](crate::Request::atomic_write) and
    /// [flushes](crate::Request::flush), which few adapters support.
    pub fn placement_operations(mut self) -> Self {
        self.options.has_placement = true;
        self
    }
}

impl QueuePairBuilder<Ud> {
    /// The Q_Key that incoming datagrams must have, below 2³¹. The default is `0x1111_1111`.
    pub fn qkey(mut self, qkey: u32) -> Self {
        self.options.qkey = qkey;
        self
    }
}

impl QpOptions {
    /// Adds the timeouts and retry counts to `attr`. `ack_timeout` applies if the program set none.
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
