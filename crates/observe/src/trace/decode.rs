//! Turns events into records: fixed structures on the data path, and named fields for everything else.
//! Fields have the names of the C structures' members.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;

use softverbs_model::transition::QpChange;
use softverbs_model::{
    AddressVector, Atomic, AttributeMask, Capacities, Destination, ImmOrInv, Operation, QpType,
    Qpn, Sge,
};
use softverbs_os::lock;

use super::record::{self, Address, Field, FieldValue, Note, Opcode, Return, Role, ValueKind, Wqe};
use crate::events::{
    CallKind, CmEvent, ConnectionParameters, Cqe, Device, Event, EventData, Failure, Handle,
    ObjectKind, SendWqe, Value, cm_event_name,
};

/// The most addresses of a device that are recorded.
const ADDRESSES: usize = 256;

#[inline]
pub fn receive(queue: Handle, qpn: Option<Qpn>, id: u64, list: &[Sge]) -> Wqe {
    let first = list.first().copied().unwrap_or_default();
    Wqe {
        id,
        len: Sge::total(list),
        queue: queue.0 as u64,
        address: first.addr,
        qpn: qpn.map_or(0, Qpn::get),
        lkey: first.lkey.0,
        sges: list.len() as u16,
        ..Wqe::default()
    }
}

#[inline]
pub fn request(send: &SendWqe<'_>) -> Wqe {
    let request = &send.request;
    let (opcode, remote, immediate, operands) = match request.operation {
        Operation::Send(ImmOrInv::None) => (Opcode::Send, None, 0, [0; 2]),
        Operation::Send(ImmOrInv::Immediate(data)) => {
            (Opcode::SendWithImmediate, None, data, [0; 2])
        }
        Operation::Send(ImmOrInv::Invalidate(key)) => {
            (Opcode::SendWithInvalidate, None, key.0, [0; 2])
        }
        Operation::Write {
            to,
            immediate: None,
        } => (Opcode::Write, Some(to), 0, [0; 2]),
        Operation::Write {
            to,
            immediate: Some(data),
        } => (Opcode::WriteWithImmediate, Some(to), data, [0; 2]),
        Operation::Read { from } => (Opcode::Read, Some(from), 0, [0; 2]),
        Operation::Atomic {
            at,
            atomic: Atomic::CompareSwap { compare, swap },
        } => (Opcode::CompareSwap, Some(at), 0, [compare, swap]),
        Operation::Atomic {
            at,
            atomic: Atomic::FetchAdd(add),
        } => (Opcode::FetchAdd, Some(at), 0, [add, 0]),
        Operation::AtomicWrite { to, .. } => (Opcode::AtomicWrite, Some(to), 0, [0; 2]),
        Operation::Flush { at, .. } => (Opcode::Flush, Some(at), 0, [0; 2]),
        Operation::Bind(bind) => (Opcode::Bind, None, bind.key.0, [bind.address, bind.len]),
        Operation::LocalInvalidate(key) => (Opcode::LocalInvalidate, None, key.0, [0; 2]),
    };
    Wqe {
        ah: send.ah.map_or(0, |ah| ah.0 as u64),
        remote_address: remote.map_or(0, |it| it.address),
        rkey: remote.map_or(0, |it| it.rkey.0),
        operands,
        immediate,
        destination: match request.destination {
            Destination::Connected => 0,
            Destination::Datagram(datagram) => datagram.qpn.get(),
            Destination::Srq(number) => number.get(),
        },
        opcode,
        flags: request.flags.bits() as u8 | if send.is_inline { Wqe::INLINE } else { 0 },
        ..receive(send.qp, Some(send.qpn), request.id, send.list)
    }
}

#[inline]
pub fn completion(cq: Handle, cqe: &Cqe) -> record::Cqe {
    let completion = &cqe.completion;
    record::Cqe {
        id: completion.id,
        cq: cq.0 as u64,
        len: completion.len,
        immediate: completion.immediate,
        qpn: completion.qpn.get(),
        source: completion.source.get(),
        vendor_error: cqe.vendor_error,
        status: cqe.status as u16,
        opcode: completion.opcode as u8,
        flags: completion.flags.bits(),
    }
}

#[inline]
pub fn outcome(value: Value, failure: Option<&Failure<'_>>) -> Return {
    let (kind, value) = match value {
        Value::Void => (ValueKind::Void, 0),
        Value::Signed(number) => (ValueKind::Signed, number as u64),
        Value::Unsigned(number) => (ValueKind::Unsigned, number),
        Value::Object(handle) => (ValueKind::Object, handle.0 as u64),
        Value::Address(address) => (ValueKind::Address, address as u64),
    };
    Return {
        value,
        kind,
        errno: failure.map_or(0, |it| it.errno),
    }
}

/// Names a process's objects by their kind and their order of creation: `cq1`, `cq2`, `qp1`.
#[derive(Default)]
pub struct Names(Mutex<BTreeMap<&'static str, u64>>);

impl Names {
    fn next(&self, kind: &ObjectKind) -> String {
        let prefix = match kind {
            ObjectKind::Context { .. } => "context",
            ObjectKind::Pd | ObjectKind::ParentDomain { .. } => "pd",
            ObjectKind::ThreadDomain => "td",
            ObjectKind::Xrcd => "xrcd",
            ObjectKind::Region(_) => "mr",
            ObjectKind::Window { .. } => "mw",
            ObjectKind::DeviceMemory => "dm",
            ObjectKind::Buffer => "buf",
            ObjectKind::AddressHandle(_) => "ah",
            ObjectKind::CompletionChannel { .. } | ObjectKind::CmChannel { .. } => "channel",
            ObjectKind::Cq(_) => "cq",
            ObjectKind::Srq { .. } => "srq",
            ObjectKind::Qp(_) => "qp",
            ObjectKind::CmId => "id",
        };
        let mut counts = lock(&self.0);
        let count = counts.entry(prefix).or_default();
        *count += 1;
        format!("{prefix}{count}")
    }
}

/// Whether [`notes`] has anything to say. It has nothing for a post or a poll that succeeds.
#[inline]
pub fn has_notes(event: &Event<'_>) -> bool {
    match event.data {
        EventData::Enter => matches!(
            event.call.kind,
            CallKind::Control | CallKind::BatchStep | CallKind::Wait
        ),
        EventData::Send(_) | EventData::Receive { .. } | EventData::Polled { .. } => false,
        EventData::Return { failure, .. } => failure.is_some_and(|it| it.cause.is_some()),
        _ => true,
    }
}

#[inline(never)]
pub fn notes(event: &Event<'_>, names: &Names) -> Vec<Note> {
    let taken = |name: &dyn Display, target: Option<Handle>, fields| Note::Event {
        name: name.to_string(),
        object: target.map_or(0, |handle| handle.0 as u64),
        fields,
    };
    let note = match event.data {
        EventData::Enter => {
            let arguments = event.call.arguments.iter().map(|it| match it.value {
                Value::Object(handle) => object(it.name, handle),
                Value::Unsigned(number) if is_address_or_key(it.name) => {
                    text(it.name, format_args!("{number:#x}"))
                }
                value => text(it.name, value),
            });
            Note::Arguments(arguments.collect())
        }
        EventData::Creating(kind) => Note::Decoded(wanted(&kind)),
        EventData::Modifying { change, .. } => Note::Decoded(qp_change(change)),
        EventData::Addresses {
            source,
            destination,
        } => {
            let source_name = if event.call.function == "rdma_bind_addr" {
                "addr"
            } else {
                "src_addr"
            };
            let both = [(source_name, source), ("dst_addr", destination)].into_iter();
            Note::Decoded(
                both.filter_map(|(name, address)| Some(text(name, address?)))
                    .collect(),
            )
        }
        EventData::Offering(parameters) => Note::Decoded(connection(&parameters)),
        EventData::Undecoded(error) => {
            Note::Decoded(vec![text("undecoded", format_args!("\"{error}\""))])
        }
        EventData::Created { object, kind, .. } => {
            let created = Note::Created {
                object: object.0 as u64,
                name: names.next(&kind),
                role: role(&kind),
            };
            return vec![created, Note::Results(granted(&kind))];
        }
        EventData::Opened { device, .. } => {
            let name = text("device", format_args!("{:?}", device.name));
            return vec![Note::Opened(addresses(device)), Note::Decoded(vec![name])];
        }
        EventData::Destroyed(handle) => Note::Destroyed(handle.0 as u64),
        EventData::Modified { qp, change, .. } => {
            let (given, attributes) = (|flags| change.mask.contains(flags), &change.attributes);
            Note::Modified {
                qp: qp.0 as u64,
                state: given(AttributeMask::STATE).then_some(change.state as u32),
                peer: given(AttributeMask::DEST_QPN | AttributeMask::AV)
                    .then(|| (attributes.dest_qpn.get(), address(&attributes.address))),
            }
        }
        EventData::SrqModified { depth, limit, .. } => {
            let both = [("max_wr", depth), ("srq_limit", limit)].into_iter();
            Note::Decoded(
                both.filter_map(|(name, value)| Some(text(name, value?)))
                    .collect(),
            )
        }
        EventData::SrqNumber { number, .. } => Note::Results(vec![text("srq_num", number)]),
        EventData::Withdrawn { count, .. } => Note::Withdrawn { count },
        EventData::CqEvent(cq) => taken(&"completion event", Some(cq), Vec::new()),
        EventData::AsyncEvent {
            object,
            kind: Some(kind),
            ..
        } => taken(&kind, object, Vec::new()),
        EventData::AsyncEvent { object, number, .. } => taken(
            &format_args!("asynchronous event {number}"),
            object,
            Vec::new(),
        ),
        EventData::CmEvent(it) => taken(
            &cm_event_name(it.kind).to_string_lossy(),
            Some(it.id.id),
            cm_event(it),
        ),
        EventData::Return {
            failure: Some(Failure {
                cause: Some(cause), ..
            }),
            ..
        } => Note::Cause(cause.to_string()),
        _ => return Vec::new(),
    };
    vec![note]
}

fn is_address_or_key(parameter: &str) -> bool {
    parameter == "iova" || parameter.ends_with("addr") || parameter.ends_with("key")
}

fn text(name: &'static str, value: impl Display) -> Field {
    Field {
        name: name.into(),
        value: FieldValue::Text(value.to_string()),
    }
}

fn object(name: &'static str, handle: Handle) -> Field {
    Field {
        name: name.into(),
        value: FieldValue::Object(handle.0 as u64),
    }
}

/// Such as `LOCAL_WRITE|REMOTE_READ`.
fn access(name: &'static str, flags: softverbs_model::Access) -> Field {
    match flags.is_empty() {
        true => text(name, 0),
        false => text(
            name,
            flags
                .to_string()
                .replace("IBV_ACCESS_", "")
                .replace(' ', ""),
        ),
    }
}

fn address(vector: &AddressVector) -> Address {
    (vector.global).map_or(Address::Lid(vector.lid), |route| {
        Address::Gid(route.destination.0)
    })
}

fn addresses(device: &Device) -> Vec<Address> {
    let gids = device
        .ports
        .iter()
        .flat_map(|port| &port.table)
        .map(|(gid, _)| gid.0);
    let gids = gids.filter(|gid| *gid != [0; 16]).map(Address::Gid);
    let lids = device
        .lids
        .iter()
        .filter(|lid| **lid != 0)
        .copied()
        .map(Address::Lid);
    lids.chain(gids).take(ADDRESSES).collect()
}

fn role(kind: &ObjectKind) -> Role {
    match kind {
        ObjectKind::Qp(qp) => Role::Qp {
            qpn: qp.qpn.get(),
            is_reliable: qp.qp_type.is_some_and(QpType::is_reliable),
            signals_all: qp.signals_all,
            send_cq: qp.send_cq.0 as u64,
            srq: qp.srq.map(|srq| srq.0 as u64),
        },
        ObjectKind::AddressHandle(vector) => Role::AddressHandle(address(vector)),
        _ => Role::Other,
    }
}

/// What the program asks of a new object.
fn wanted(kind: &ObjectKind) -> Vec<Field> {
    match *kind {
        ObjectKind::Region(region) => {
            vec![text("length", region.len), access("access", region.access)]
        }
        ObjectKind::AddressHandle(vector) => address_vector(&vector),
        ObjectKind::Cq(cq) => vec![
            text("cqe", cq.depth),
            object("channel", cq.channel.unwrap_or_default()),
        ],
        ObjectKind::Srq { depth, sges, cq } => {
            let sizes = [text("max_wr", depth), text("max_sge", sges)];
            sizes
                .into_iter()
                .chain(cq.map(|cq| object("cq", cq)))
                .collect()
        }
        ObjectKind::Qp(qp) => {
            let mut fields = Vec::from_iter(qp.qp_type.map(|it| text("qp_type", it)));
            fields.extend([
                object("send_cq", qp.send_cq),
                object("recv_cq", qp.receive_cq),
            ]);
            fields.extend(qp.srq.map(|srq| object("srq", srq)));
            fields.extend(capacities(&qp.capacities));
            fields.push(text("sq_sig_all", u8::from(qp.signals_all)));
            fields
        }
        _ => Vec::new(),
    }
}

/// What the library has chosen for a new object.
fn granted(kind: &ObjectKind) -> Vec<Field> {
    match *kind {
        ObjectKind::Region(region) => {
            let keys = [("lkey", region.lkey), ("rkey", region.rkey)].into_iter();
            keys.filter_map(|(name, key)| Some(text(name, key?)))
                .collect()
        }
        ObjectKind::Window { rkey } => vec![text("rkey", rkey)],
        ObjectKind::CompletionChannel { fd } | ObjectKind::CmChannel { fd } => vec![text("fd", fd)],
        ObjectKind::Cq(cq) => vec![text("cqe", cq.depth)],
        ObjectKind::Srq { depth, .. } => vec![text("max_wr", depth)],
        ObjectKind::Qp(qp) => capacities(&qp.capacities).into(),
        _ => Vec::new(),
    }
}

fn capacities(cap: &Capacities) -> [Field; 5] {
    [
        text("max_send_wr", cap.sends),
        text("max_recv_wr", cap.receives),
        text("max_send_sge", cap.send_sges),
        text("max_recv_sge", cap.receive_sges),
        text("max_inline_data", cap.inline),
    ]
}

fn address_vector(vector: &AddressVector) -> Vec<Field> {
    let mut fields = match vector.global {
        Some(route) => vec![
            text("dgid", route.destination),
            text("sgid_index", route.source_index),
            text("hop_limit", route.hop_limit),
        ],
        None => vec![text("is_global", 0)],
    };
    let traffic_class = vector.global.map_or(0, |route| route.traffic_class);
    let optional = [
        ("traffic_class", traffic_class.into()),
        ("dlid", vector.lid),
        ("sl", vector.service_level.into()),
    ];
    fields.extend(
        optional
            .into_iter()
            .filter(|it| it.1 != 0)
            .map(|(name, value)| text(name, value)),
    );
    fields
}

/// The attributes that the mask names.
fn qp_change(change: &QpChange) -> Vec<Field> {
    use AttributeMask as Mask;
    let it = &change.attributes;
    let all = [
        (Mask::STATE, text("qp_state", change.state)),
        (Mask::CUR_STATE, text("cur_qp_state", change.assumed_state)),
        (
            Mask::EN_SQD_ASYNC_NOTIFY,
            text("en_sqd_async_notify", u8::from(it.notify_drained)),
        ),
        (Mask::PORT, text("port_num", it.port)),
        (Mask::PKEY_INDEX, text("pkey_index", it.pkey_index)),
        (Mask::ACCESS_FLAGS, access("qp_access_flags", it.access)),
        (Mask::QKEY, text("qkey", format_args!("{:#x}", it.qkey))),
        (Mask::PATH_MTU, text("path_mtu", it.path_mtu)),
        (Mask::DEST_QPN, text("dest_qp_num", it.dest_qpn)),
        (Mask::RQ_PSN, text("rq_psn", it.rq_psn)),
        (Mask::SQ_PSN, text("sq_psn", it.sq_psn)),
        (
            Mask::MAX_DEST_RD_ATOMIC,
            text("max_dest_rd_atomic", it.max_dest_rd_atomic),
        ),
        (
            Mask::MAX_QP_RD_ATOMIC,
            text("max_rd_atomic", it.max_rd_atomic),
        ),
        (Mask::MIN_RNR_TIMER, text("min_rnr_timer", it.min_rnr_timer)),
        (Mask::TIMEOUT, text("timeout", it.timeout)),
        (Mask::RETRY_CNT, text("retry_cnt", it.retry_count)),
        (Mask::RNR_RETRY, text("rnr_retry", it.rnr_retry)),
    ];
    let others = all
        .iter()
        .fold(change.mask - Mask::AV, |rest, (flag, _)| rest - *flag);
    let named = all
        .into_iter()
        .filter(|(flag, _)| change.mask.contains(*flag));
    let mut fields: Vec<_> = named.map(|(_, field)| field).collect();
    if change.mask.contains(Mask::AV) {
        fields.extend(address_vector(&it.address));
    }
    fields.extend((!others.is_empty()).then(|| text("attr_mask", format_args!("... | {others}"))));
    fields
}

fn connection(parameters: &ConnectionParameters) -> Vec<Field> {
    vec![
        text("private_data_len", parameters.private_data_len),
        text("responder_resources", parameters.responder_resources),
        text("initiator_depth", parameters.initiator_depth),
        text("retry_count", parameters.retry_count),
        text("rnr_retry_count", parameters.rnr_retry_count),
    ]
}

fn cm_event(event: &CmEvent) -> Vec<Field> {
    let mut fields = vec![text("status", event.status)];
    fields.extend(
        event
            .id
            .destination
            .map(|address| text("dst_addr", address)),
    );
    if let Some(listener) = event.listener {
        fields.push(object("listen_id", listener));
        fields.extend(event.parameters.iter().flat_map(connection));
    }
    fields
}
