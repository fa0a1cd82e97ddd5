//! Writes a process's connections to other hosts into its report, as they change.
//!
//! A process that stays on its host writes nothing, except for a QP that it leaves in INIT.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use softverbs_model::transition::QpChange;
use softverbs_model::{
    Access, AddressVector, AttributeMask, CompletionOpcode, EventKind, GidType, LinkLayer,
    Operation, QpState, Qpn, SendFlags, Sge, Status,
};
use softverbs_os::exit::{self, ExitHandler};
use softverbs_os::stack::CallSite;
use softverbs_os::symbols::Symbols;
use softverbs_os::{lock, random};

use super::{
    Address, Change, End, Entry, Failure, Line, Path, Process, Sending, State, Time, VERSION,
};
use crate::check::finding::Stack;
use crate::check::frames;
use crate::check::output::ReportLine;
use crate::events::{Cqe, Device, Event, EventData, Handle, ObjectKind, SendWqe};

/// How often the process notes in its report that it is still running.
const HEARTBEAT: Duration = Duration::from_millis(100);
/// How many deregistrations are written at once. Of later ones, this many of the latest are written when a
/// QP fails or the process exits, so that a report does not grow with the traffic.
const KEYS: usize = 1024;
/// The most outstanding requests of a QP that are remembered.
const REQUESTS: usize = 1 << 16;
/// How many callers of the blamed frame a stack keeps.
const CALLERS: usize = 6;
/// Parts of the names of the counters that tell of lost or damaged packets, across drivers.
const ERROR_COUNTERS: [&str; 12] = [
    "discard",
    "downed",
    "drop",
    "duplicate",
    "err",
    "malformed",
    "nak",
    "out_of",
    "retr",
    "timeout",
    "unknown",
    "wrong",
];

pub struct ConnectionLog {
    this: Weak<Self>,
    /// Whether any QP is connected to another host. Until then the data path takes no lock.
    has_remote_peer: AtomicBool,
    tables: Mutex<Tables>,
}

#[derive(Default)]
struct Tables {
    devices: HashMap<Handle, Arc<Device>>,
    qps: HashMap<Handle, Qp>,
    by_number: HashMap<Qpn, Handle>,
    /// The rkeys of the regions that peers may access.
    rkeys: HashMap<Handle, u32>,
    /// The deregistrations that have not been written yet.
    unwritten: VecDeque<(u32, Time, CallSite)>,
    written_keys: usize,
    ends: u64,
    writer: Writer,
}

struct Qp {
    context: Handle,
    end: End,
    signals_all: bool,
    is_remote: bool,
    /// The calls that its next line will have.
    sites: Vec<(&'static str, CallSite)>,
    requests: VecDeque<Request>,
}

struct Request {
    id: u64,
    opcode: CompletionOpcode,
    length: u64,
    rkey: Option<u32>,
    is_signaled: bool,
    site: CallSite,
}

#[derive(Default)]
struct Writer {
    report: PathBuf,
    process: u32,
    /// The process's own line, once anything has been written.
    heartbeat: Option<ReportLine>,
    symbols: Symbols,
}

fn now() -> Time {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |time| time.as_millis() as Time)
}

impl ConnectionLog {
    pub fn new(report: PathBuf) -> Arc<Self> {
        let writer = Writer {
            report,
            process: random() as u32,
            ..Writer::default()
        };
        let log = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            has_remote_peer: AtomicBool::new(false),
            tables: Mutex::new(Tables {
                writer,
                ..Tables::default()
            }),
        });
        exit::register(log.this.clone());
        log
    }

    pub fn read(&self, event: &Event<'_>) {
        let tables = || lock(&self.tables);
        match event.data {
            EventData::Send(wqe) if self.has_remote_peer.load(Relaxed) => tables().posted(wqe),
            EventData::Polled { cqe, .. } if self.has_remote_peer.load(Relaxed) => {
                tables().completed(cqe)
            }
            EventData::Withdrawn { queue, count } if event.call.function != "ibv_post_recv" => {
                if let Some(Qp { requests, .. }) = tables().qps.get_mut(&queue) {
                    requests.truncate(requests.len().saturating_sub(count));
                }
            }
            EventData::Opened { context, device } => {
                _ = tables().devices.insert(context, Arc::new(device.clone()))
            }
            EventData::Created { object, kind, uses } => tables().created(object, kind, uses),
            EventData::Destroyed(object) => tables().destroyed(object),
            EventData::Modified { qp, change, .. } => {
                let is_remote = tables().modified(qp, change);
                if is_remote && !self.has_remote_peer.swap(true, Relaxed) {
                    self.start_heartbeat();
                }
            }
            EventData::AsyncEvent {
                object: Some(qp),
                kind:
                    Some(EventKind::QpFatal | EventKind::QpRequestError | EventKind::QpAccessError),
                ..
            } => tables().enter(qp, State::Err),
            _ => {}
        }
    }

    /// A process that is killed writes no last line. Its heartbeat tells when that happened.
    fn start_heartbeat(&self) {
        let this = self.this.clone();
        let _ = softverbs_os::thread::spawn(move || {
            while let Some(this) = this.upgrade() {
                if let Some(line) = &lock(&this.tables).writer.heartbeat {
                    let _ = line.update(now());
                }
                std::thread::sleep(HEARTBEAT);
            }
        });
    }
}

impl ExitHandler for ConnectionLog {
    fn try_run(&self) -> bool {
        let Ok(mut tables) = self.tables.try_lock() else {
            return false;
        };
        let tables = &mut *tables;
        for qp in tables.qps.values_mut().filter(|qp| qp.was_left_in_init()) {
            tables.writer.write_end(qp);
        }
        if tables.writer.heartbeat.is_some() {
            tables.write_keys();
            tables.writer.write(Entry::Exit { time: now() });
        }
        true
    }
}

impl Tables {
    fn created(&mut self, object: Handle, kind: ObjectKind, uses: &[Handle]) {
        match (kind, uses.last()) {
            (ObjectKind::Qp(qp), Some(&context))
                if qp.qp_type.is_some_and(|it| it.is_reliable()) =>
            {
                self.by_number.insert(qp.qpn, object);
                self.begin(object, context, qp.qpn.get(), qp.signals_all);
            }
            (ObjectKind::Region(region), _) => {
                let is_exposed = region
                    .access
                    .intersects(Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
                self.rkeys.extend(
                    region
                        .rkey
                        .filter(|_| is_exposed)
                        .map(|rkey| (object, rkey.0)),
                );
            }
            _ => {}
        }
    }

    fn begin(&mut self, object: Handle, context: Handle, qp_num: u32, signals_all: bool) {
        self.ends += 1;
        let qp = Qp {
            context,
            end: End {
                id: self.ends,
                qp_num,
                ..End::default()
            },
            signals_all,
            is_remote: false,
            sites: Vec::new(),
            requests: VecDeque::new(),
        };
        self.qps.insert(object, qp);
    }

    fn destroyed(&mut self, object: Handle) {
        if self.devices.remove(&object).is_some() {
            let of_context = self.qps.iter().filter(|(_, qp)| qp.context == object);
            for qp in Vec::from_iter(of_context.map(|(handle, _)| *handle)) {
                self.destroyed(qp);
            }
        }
        self.enter(object, State::Destroyed);
        if let Some(qp) = self.qps.remove(&object) {
            self.by_number.remove(&qp.end.qpn());
        }
        if let Some(rkey) = self.rkeys.remove(&object) {
            if self.unwritten.len() == KEYS {
                self.unwritten.pop_front();
            }
            self.unwritten.push_back((rkey, now(), CallSite::capture()));
            if self.writer.heartbeat.is_some() && self.written_keys < KEYS {
                self.write_keys();
            }
        }
    }

    fn write_keys(&mut self) {
        self.written_keys += self.unwritten.len();
        for (rkey, time, site) in std::mem::take(&mut self.unwritten) {
            let stacks = vec![self.writer.stack("deregistered", &site)];
            self.writer.write(Entry::Key { rkey, time, stacks });
        }
    }

    /// Returns whether the QP is connected to another host.
    fn modified(&mut self, object: Handle, change: &QpChange) -> bool {
        let Some((qp, device)) = self.qps.get_mut(&object).and_then(|qp| {
            let device = self.devices.get(&qp.context)?;
            Some((qp, device))
        }) else {
            return false;
        };
        let (given, attributes) = (|mask| change.mask.contains(mask), &change.attributes);
        if given(AttributeMask::PORT) {
            describe_port(&mut qp.end, device, attributes.port);
        }
        if given(AttributeMask::AV | AttributeMask::DEST_QPN) {
            let (source, gid_type) = source(device, qp.end.port_num, &attributes.address);
            let destination = destination(device, qp.end.port_num, &attributes.address);
            qp.is_remote = !is_own(device, destination);
            qp.end.path = Some(Path {
                source,
                gid_type: gid_type.map(String::from),
                destination,
                dest_qp_num: attributes.dest_qpn.get(),
                path_mtu: attributes.path_mtu.bytes(),
                rq_psn: attributes.rq_psn.get(),
            });
        }
        if given(AttributeMask::SQ_PSN) {
            qp.end.sending = Some(Sending {
                sq_psn: attributes.sq_psn.get(),
                timeout: attributes.timeout,
                retry_cnt: attributes.retry_count,
            });
        }
        let Qp {
            is_remote,
            context,
            signals_all,
            end: End { qp_num, .. },
            ..
        } = *qp;
        match change.state {
            _ if !given(AttributeMask::STATE) => {}
            QpState::Init => self.enter(object, State::Init),
            QpState::Rtr => self.enter(object, State::Rtr),
            QpState::Rts => self.enter(object, State::Rts),
            QpState::Error => self.enter(object, State::Err),
            QpState::Reset => {
                self.enter(object, State::Reset);
                self.begin(object, context, qp_num, signals_all);
            }
            QpState::Sqd | QpState::Sqe => {}
        }
        is_remote
    }

    fn enter(&mut self, object: Handle, state: State) {
        let Some(qp) = self
            .qps
            .get_mut(&object)
            .filter(|qp| qp.end.entered(state).is_none())
        else {
            return;
        };
        qp.end.history.push(Change { time: now(), state });
        qp.sites.push((label(state), CallSite::capture()));
        if qp.is_remote || matches!(state, State::Reset | State::Destroyed) && qp.was_left_in_init()
        {
            self.writer.write_end(qp);
            if state == State::Err || self.written_keys == 0 {
                self.write_keys();
            }
        }
    }

    fn posted(&mut self, wqe: &SendWqe<'_>) {
        let Some(qp) = self.qps.get_mut(&wqe.qp).filter(|qp| qp.is_remote) else {
            return;
        };
        if qp.requests.len() == REQUESTS {
            qp.requests.pop_front();
        }
        let target = match wqe.request.operation {
            Operation::Write { to: at, .. }
            | Operation::Read { from: at }
            | Operation::Atomic { at, .. } => Some(at),
            _ => None,
        };
        qp.requests.push_back(Request {
            id: wqe.request.id,
            opcode: wqe.request.operation.opcode(),
            length: Sge::total(wqe.list),
            rkey: target.map(|at| at.rkey.0),
            is_signaled: wqe.request.flags.contains(SendFlags::SIGNALED),
            site: CallSite::capture(),
        });
    }

    fn completed(&mut self, cqe: &Cqe) {
        let completion = &cqe.completion;
        let Some(&object) = self.by_number.get(&completion.qpn) else {
            return;
        };
        let Some(qp) = self.qps.get_mut(&object).filter(|qp| qp.is_remote) else {
            return;
        };
        let is_success = completion.status == Status::Success;
        qp.end.has_worked |= is_success;
        if is_success && completion.opcode.is_receive() {
            return;
        }
        // An unsignaled request completes only with an error, unless its QP signals all.
        let can_complete = |request: &Request| !is_success || request.is_signaled || qp.signals_all;
        let at = qp
            .requests
            .iter()
            .position(|it| it.id == completion.id && can_complete(it));
        let request = at.and_then(|at| qp.requests.drain(..=at).next_back());
        if is_success || qp.end.failure.is_some() {
            return;
        }
        let Some(request) =
            request.filter(|_| completion.status != Status::Flushed && !cqe.is_injected)
        else {
            return self.enter(object, State::Err);
        };
        let time = now();
        qp.end.history.push(Change {
            time,
            state: State::Err,
        });
        qp.sites.push(("posted", request.site));
        qp.end.failure = Some(Failure {
            time,
            status: cqe.status,
            request: request.opcode.to_string(),
            length: request.length,
            rkey: request.rkey,
            counters: error_counters(&qp.end.device, qp.end.port_num),
        });
        self.writer.write_end(qp);
    }
}

impl Qp {
    /// Whether a peer on another host may be waiting for it in vain.
    fn was_left_in_init(&self) -> bool {
        let can_be_reached = |address: &Address| !matches!(address, Address::Gid(gid) if gid.to_canonical().is_loopback());
        self.end.path.is_none()
            && self.end.entered(State::Init).is_some()
            && self.end.addresses.iter().all(can_be_reached)
    }
}

impl Writer {
    /// A report that cannot be written has been complained about when it was created.
    fn write(&mut self, entry: Entry) {
        let line = |entry| Line {
            version: VERSION,
            process: self.process,
            entry,
        };
        if self.heartbeat.is_none() {
            let host = rustix::system::uname().nodename().to_string_lossy().into();
            let (pid, alive) = (std::process::id(), now());
            let process = line(Entry::Process(Process { pid, host, alive }));
            self.heartbeat = ReportLine::append(&self.report, &process, Some(alive), true).ok();
        }
        let _ = ReportLine::append(&self.report, &line(entry), None, true);
    }

    fn write_end(&mut self, qp: &mut Qp) {
        // The move to INIT is of interest only if it was the last.
        let sites = qp
            .sites
            .drain(..)
            .filter(|(it, _)| *it != label(State::Init) || qp.end.path.is_none());
        let stacks = sites
            .map(|(label, site)| self.stack(label, &site))
            .collect();
        self.write(Entry::Connection(Box::new(End {
            stacks,
            ..qp.end.clone()
        })));
    }

    fn stack(&mut self, label: &str, site: &CallSite) -> Stack {
        let all = site
            .addresses()
            .iter()
            .flat_map(|address| self.symbols.frames(*address));
        let mut frames = frames::of_program(all);
        let blamed = frames
            .iter()
            .position(|frame| frames::library(frame).is_none());
        frames.truncate(blamed.unwrap_or(0) + 1 + CALLERS);
        Stack {
            label: label.into(),
            pid: std::process::id(),
            frames,
        }
    }
}

/// The label of the stack of the call in which a QP enters `state`.
pub(super) fn label(state: State) -> &'static str {
    match state {
        State::Init => "moved to INIT",
        State::Rtr => "moved to RTR",
        State::Rts => "moved to RTS",
        State::Err => "in ERR",
        State::Reset => "reset",
        State::Destroyed => "destroyed",
    }
}

fn lid(device: &Device, port: u8) -> Option<Address> {
    let lid = device.lids.get(usize::from(port).checked_sub(1)?)?;
    (*lid != 0).then_some(Address::Lid(*lid))
}

fn addresses(device: &Device, port: u8) -> impl Iterator<Item = Address> {
    let table = device.port(port).into_iter().flat_map(|port| &port.table);
    let gids = table
        .filter(|(gid, _)| gid.0 != [0; 16])
        .map(|(gid, _)| Address::Gid(gid.0.into()));
    lid(device, port).into_iter().chain(gids)
}

fn is_own(device: &Device, address: Address) -> bool {
    let mut own = (1..=device.ports.len() as u8).flat_map(|port| addresses(device, port));
    matches!(address, Address::Gid(gid) if gid.to_canonical().is_loopback())
        || own.any(|it| it == address)
}

fn describe_port(end: &mut End, device: &Device, port: u8) {
    (end.device, end.port_num) = (device.name.clone(), port);
    end.active_mtu = device.port(port).map_or(0, |port| port.mtu.bytes());
    end.addresses = addresses(device, port).collect();
    // A table has each address once for each version of RoCE.
    end.addresses.dedup();
}

/// Within a subnet, InfiniBand routes by the LID even if there is a GRH.
fn destination(device: &Device, port: u8, vector: &AddressVector) -> Address {
    let is_ethernet = device
        .port(port)
        .is_some_and(|port| port.link_layer == LinkLayer::Ethernet);
    match vector.global.filter(|_| is_ethernet) {
        Some(route) => Address::Gid(route.destination.0.into()),
        None => Address::Lid(vector.lid),
    }
}

fn source(
    device: &Device,
    port: u8,
    vector: &AddressVector,
) -> (Option<Address>, Option<&'static str>) {
    let entry = vector.global.and_then(|route| {
        device
            .port(port)?
            .table
            .get(usize::from(route.source_index))
    });
    match entry {
        Some((gid, GidType::RoceV1)) => (Some(Address::Gid(gid.0.into())), Some("RoCE v1")),
        Some((gid, GidType::RoceV2)) => (Some(Address::Gid(gid.0.into())), Some("RoCE v2")),
        Some((_, GidType::InfiniBand)) | None => (lid(device, port), None),
    }
}

fn error_counters(device: &str, port: u8) -> BTreeMap<String, u64> {
    let files = ["counters", "hw_counters"]
        .into_iter()
        .flat_map(|directory| {
            fs::read_dir(format!(
                "/sys/class/infiniband/{device}/ports/{port}/{directory}"
            ))
            .into_iter()
            .flatten()
            .flatten()
        });
    let counters = files.filter_map(|file| {
        let name = file
            .file_name()
            .into_string()
            .ok()
            .filter(|name| ERROR_COUNTERS.iter().any(|it| name.contains(it)))?;
        let count: u64 = fs::read_to_string(file.path()).ok()?.trim().parse().ok()?;
        (count > 0).then_some((name, count))
    });
    counters.collect()
}
