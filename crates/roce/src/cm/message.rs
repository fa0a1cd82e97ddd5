//! The fields of the connection manager's messages (InfiniBand specification, chapter 12, which
//! Linux lays out in include/rdma/ibta_vol1_c12.h). "Local" and "remote" are from the sender's
//! side.

use super::bits::{Cursor, Layout, field};
use super::ip::ServiceId;
use softverbs_model::{Gid, Psn, Qpn};

/// A communication id: one end's identifier for a connection. Zero means "not known yet".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CommId(pub u32);

field!(CommId, |bits| CommId(bits as u32), |id: CommId| id.0.into());

/// Why a connection was refused. Programs see the number as the status of their event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RejectReason(pub u16);

field!(
    RejectReason,
    |bits| RejectReason(bits as u16),
    |reason: RejectReason| reason.0.into()
);

impl RejectReason {
    /// The listener's process is out of memory.
    pub const NO_RESOURCES: Self = Self(3);
    /// The sender gave up waiting.
    pub const TIMEOUT: Self = Self(4);
    /// No such connection.
    pub const INVALID_COMM_ID: Self = Self(6);
    /// Nobody listens there.
    pub const INVALID_SERVICE_ID: Self = Self(8);
    /// A transport that we do not have.
    pub const INVALID_TRANSPORT: Self = Self(9);
    /// The QP is already part of another connection.
    pub const STALE_CONNECTION: Self = Self(10);
    /// The path does not end at this port.
    pub const INVALID_GID: Self = Self(12);
    /// The path MTU is not a valid one, or is more than the port carries.
    pub const INVALID_MTU: Self = Self(26);
    /// The program refused.
    pub const CONSUMER: Self = Self(28);
    /// The program refused the vendor's connection options.
    pub const VENDOR_OPTION: Self = Self(35);
}

/// The outcome of a service look-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SidrStatus(pub u8);

field!(
    SidrStatus,
    |bits| SidrStatus(bits as u8),
    |status: SidrStatus| status.0.into()
);

impl SidrStatus {
    /// The reply names a QP.
    pub const FOUND: Self = Self(0);
    /// Nobody listens there.
    pub const UNSUPPORTED: Self = Self(1);
    /// The program refused.
    pub const REJECTED: Self = Self(2);
}

/// The message that a REJ or MRA answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Subject {
    /// A REQ.
    #[default]
    Request = 0,
    /// A REP.
    Reply = 1,
    /// Neither a REQ nor a REP.
    Other = 2,
}

field!(
    Subject,
    |bits| match bits {
        0 => Subject::Request,
        1 => Subject::Reply,
        _ => Subject::Other,
    },
    |subject| subject as u128
);

/// A field of `N` bytes that is padded with zeros. The length of its data is not transmitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Padded<const N: usize>(pub [u8; N]);

impl<const N: usize> Padded<N> {
    /// Pads `data`, unless it is too long.
    pub fn new(data: &[u8]) -> Option<Self> {
        let mut padded = Self::default();
        padded.0.get_mut(..data.len())?.copy_from_slice(data);
        Some(padded)
    }
}

impl<const N: usize> Default for Padded<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

/// The two communication ids that most messages begin with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ids {
    pub local: CommId,
    pub remote: CommId,
}

impl Ids {
    /// The same pair, as the other end writes it.
    pub fn reversed(self) -> Self {
        Self {
            local: self.remote,
            remote: self.local,
        }
    }
}

impl Layout for Ids {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        cursor.field(&mut self.local, 32);
        cursor.field(&mut self.remote, 32);
    }
}

/// The route that a connection's packets take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CmPath {
    pub local_lid: u16,
    pub remote_lid: u16,
    pub local_gid: Gid,
    pub remote_gid: Gid,
    pub flow_label: u32,
    pub rate: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub service_level: u8,
    pub subnet_local: bool,
    /// The `timeout` attribute for the receiver's QP.
    pub ack_timeout: u8,
}

impl Layout for CmPath {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        cursor.field(&mut self.local_lid, 16);
        cursor.field(&mut self.remote_lid, 16);
        cursor.field(&mut self.local_gid, 128);
        cursor.field(&mut self.remote_gid, 128);
        cursor.field(&mut self.flow_label, 20);
        cursor.skip(6);
        cursor.field(&mut self.rate, 6);
        cursor.field(&mut self.traffic_class, 8);
        cursor.field(&mut self.hop_limit, 8);
        cursor.field(&mut self.service_level, 4);
        cursor.field(&mut self.subnet_local, 1);
        cursor.skip(3);
        cursor.field(&mut self.ack_timeout, 5);
        cursor.skip(3);
    }
}

/// A transport service type and its extension, which a REQ keeps in two places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CmTransportType(u32);

impl CmTransportType {
    /// Reliable connection.
    pub const RC: Self = Self(0);
    /// Unreliable connection.
    pub const UC: Self = Self(1);
    /// Extended reliable connection, from a sending QP to a receiving one.
    pub const XRC: Self = Self(3 | (1 << 2));
}

/// REQ: asks for a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CmReq {
    pub local_id: CommId,
    /// The vendor of the ECE options in [`Mad::modifier`](super::Mad::modifier).
    pub vendor: u32,
    pub service: ServiceId,
    pub guid: u64,
    pub qkey: u32,
    pub qpn: Qpn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    /// How long the receiver may take to answer, as a power of two times 4.096 µs.
    pub remote_response_timeout: u8,
    /// How long the sender may take to answer.
    pub local_response_timeout: u8,
    pub transport: CmTransportType,
    pub flow_control: bool,
    /// The first PSN that the sender expects to *receive*.
    pub starting_psn: Psn,
    pub retry_count: u8,
    pub pkey: u16,
    /// The path MTU, numbered as in `enum ibv_mtu`.
    pub mtu: u8,
    pub rnr_retry_count: u8,
    pub max_retries: u8,
    pub srq: bool,
    pub path: CmPath,
    pub alternate_path: CmPath,
    pub private: Padded<92>,
}

impl Layout for CmReq {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        cursor.field(&mut self.local_id, 32);
        cursor.skip(8);
        cursor.field(&mut self.vendor, 24);
        cursor.field(&mut self.service.0, 64);
        cursor.field(&mut self.guid, 64);
        cursor.skip(32);
        cursor.field(&mut self.qkey, 32);
        cursor.field(&mut self.qpn, 24);
        cursor.field(&mut self.responder_resources, 8);
        cursor.skip(24);
        cursor.field(&mut self.initiator_depth, 8);
        cursor.skip(24);
        cursor.field(&mut self.remote_response_timeout, 5);
        cursor.split_field(&mut self.transport.0, 0, 2);
        cursor.field(&mut self.flow_control, 1);
        cursor.field(&mut self.starting_psn, 24);
        cursor.field(&mut self.local_response_timeout, 5);
        cursor.field(&mut self.retry_count, 3);
        cursor.field(&mut self.pkey, 16);
        cursor.field(&mut self.mtu, 4);
        cursor.skip(1);
        cursor.field(&mut self.rnr_retry_count, 3);
        cursor.field(&mut self.max_retries, 4);
        cursor.field(&mut self.srq, 1);
        cursor.split_field(&mut self.transport.0, 2, 3);
        self.path.fields(cursor);
        self.alternate_path.fields(cursor);
        cursor.bytes(&mut self.private.0);
    }
}

/// REP: accepts a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CmRep {
    pub ids: Ids,
    pub qkey: u32,
    pub qpn: Qpn,
    /// The receiving end of an XRC connection puts its QP number here, instead of in `qpn`.
    pub xrc_qpn: Qpn,
    /// The vendor of the ECE options in [`Mad::modifier`](super::Mad::modifier).
    pub vendor: u32,
    /// The first PSN that the sender expects to *receive*.
    pub starting_psn: Psn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub ack_delay: u8,
    pub failover: u8,
    pub flow_control: bool,
    pub rnr_retry_count: u8,
    pub srq: bool,
    pub guid: u64,
    pub private: Padded<196>,
}

impl CmRep {
    /// The sender's QP, on a connection of this transport.
    pub fn qpn_for(&self, transport: CmTransportType) -> Qpn {
        if transport == CmTransportType::XRC {
            self.xrc_qpn
        } else {
            self.qpn
        }
    }
}

impl Layout for CmRep {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        self.ids.fields(cursor);
        cursor.field(&mut self.qkey, 32);
        cursor.field(&mut self.qpn, 24);
        cursor.split_field(&mut self.vendor, 16, 8);
        cursor.field(&mut self.xrc_qpn, 24);
        cursor.split_field(&mut self.vendor, 8, 8);
        cursor.field(&mut self.starting_psn, 24);
        cursor.split_field(&mut self.vendor, 0, 8);
        cursor.field(&mut self.responder_resources, 8);
        cursor.field(&mut self.initiator_depth, 8);
        cursor.field(&mut self.ack_delay, 5);
        cursor.field(&mut self.failover, 2);
        cursor.field(&mut self.flow_control, 1);
        cursor.field(&mut self.rnr_retry_count, 3);
        cursor.field(&mut self.srq, 1);
        cursor.skip(4);
        cursor.field(&mut self.guid, 64);
        cursor.bytes(&mut self.private.0);
    }
}

/// RTU or DREP: confirms a REP or a DREQ.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Confirmation {
    pub ids: Ids,
    pub private: Padded<224>,
}

impl Layout for Confirmation {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        self.ids.fields(cursor);
        cursor.bytes(&mut self.private.0);
    }
}

/// REJ: refuses a connection, or withdraws a request for one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reject {
    pub ids: Ids,
    pub subject: Subject,
    pub reason: RejectReason,
    pub info_length: u8,
    /// Additional reject information. With the reason `TIMEOUT`, it is the sender's GUID.
    pub info: Padded<72>,
    pub private: Padded<148>,
}

impl Layout for Reject {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        self.ids.fields(cursor);
        cursor.field(&mut self.subject, 2);
        cursor.skip(6);
        cursor.field(&mut self.info_length, 7);
        cursor.skip(1);
        cursor.field(&mut self.reason, 16);
        cursor.bytes(&mut self.info.0);
        cursor.bytes(&mut self.private.0);
    }
}

/// MRA: the message has arrived, and the answer will take a while.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mra {
    pub ids: Ids,
    pub subject: Subject,
    /// How much longer to wait, as a power of two times 4.096 µs.
    pub service_timeout: u8,
    pub private: Padded<222>,
}

impl Layout for Mra {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        self.ids.fields(cursor);
        cursor.field(&mut self.subject, 2);
        cursor.skip(6);
        cursor.field(&mut self.service_timeout, 5);
        cursor.skip(3);
        cursor.bytes(&mut self.private.0);
    }
}

/// DREQ: ends a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Disconnect {
    pub ids: Ids,
    pub remote_qpn: Qpn,
    pub private: Padded<220>,
}

impl Layout for Disconnect {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        self.ids.fields(cursor);
        cursor.field(&mut self.remote_qpn, 24);
        cursor.skip(8);
        cursor.bytes(&mut self.private.0);
    }
}

/// SIDR_REQ: asks which UD QP offers a service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SidrReq {
    pub request_id: CommId,
    pub pkey: u16,
    pub service: ServiceId,
    pub private: Padded<216>,
}

impl Layout for SidrReq {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        cursor.field(&mut self.request_id, 32);
        cursor.field(&mut self.pkey, 16);
        cursor.skip(16);
        cursor.field(&mut self.service.0, 64);
        cursor.bytes(&mut self.private.0);
    }
}

/// SIDR_REP: answers a look-up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SidrRep {
    pub request_id: CommId,
    pub status: SidrStatus,
    pub info_length: u8,
    /// The vendor of the ECE options in [`Mad::modifier`](super::Mad::modifier).
    pub vendor: u32,
    pub qpn: Qpn,
    pub service: ServiceId,
    pub qkey: u32,
    pub info: Padded<72>,
    pub private: Padded<136>,
}

impl SidrRep {
    /// The answer for a program that rejects the request, or has exited.
    pub fn rejection() -> Self {
        Self {
            status: SidrStatus::REJECTED,
            ..Self::default()
        }
    }
}

impl Layout for SidrRep {
    fn fields(&mut self, cursor: &mut Cursor<'_>) {
        cursor.field(&mut self.request_id, 32);
        cursor.field(&mut self.status, 8);
        cursor.field(&mut self.info_length, 8);
        cursor.split_field(&mut self.vendor, 8, 16);
        cursor.field(&mut self.qpn, 24);
        cursor.split_field(&mut self.vendor, 0, 8);
        cursor.field(&mut self.service.0, 64);
        cursor.field(&mut self.qkey, 32);
        cursor.bytes(&mut self.info.0);
        cursor.bytes(&mut self.private.0);
    }
}
