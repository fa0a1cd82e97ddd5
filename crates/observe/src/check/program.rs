//! The state that the rules keep about a program: its objects, and the work requests whose
//! completions it has not polled.
//!
//! The state is bounded by the program's objects and queue depths, and does not grow with traffic.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;

use super::rules::buffers::{ScatterRanges, Snapshot, Timestamps};
use super::rules::events::BlockedThread;
use super::rules::injected::InjectedFaults;
use super::rules::queues::SrqLimitState;
use super::rules::stale::StaleRange;
use softverbs_model::text::counted;
use softverbs_model::trace::{Handle, ObjectKind, PendingWqe};
use softverbs_model::transition::QpChange;
use softverbs_model::{
    AddressVector, AttributeMask, Backing, CompletionOpcode, Destination, Key, QpAttributes,
    QpState, QpType, Qpn, QpnBlock, Region, SendRequest, Sge,
};
use softverbs_os::stack::CallSite;

/// How many destroyed objects are remembered.
const MAX_DESTROYED: usize = 4096;

/// Where, on which thread and when an event happened.
pub struct Call {
    pub site: CallSite,
    pub thread: u32,
    /// Nanoseconds on the host's clock.
    pub now: u64,
    /// A sequence number that orders the creation of objects against changes of the memory map.
    pub epoch: u64,
}

#[derive(Default)]
pub struct Program {
    /// The live objects, and the recently destroyed ones.
    pub objects: HashMap<Handle, Object>,
    /// The handle and epoch of each destroyed object that is still in `objects`, oldest first.
    recently_destroyed: VecDeque<(Handle, u64)>,
    /// How many device contexts are open.
    pub contexts: usize,
    /// The block that the process's latest QP number came from.
    pub block: Option<QpnBlock>,
    /// When the process took that block.
    pub block_since: u64,
    pub qps: HashMap<Qpn, Qp>,
    /// The receive queues, by the handle of their QP or SRQ.
    pub receives: HashMap<Handle, Receives>,
    /// The number and the CQ of each XRC SRQ.
    pub xrc_srqs: HashMap<Handle, (Qpn, Handle)>,
    pub regions: HashMap<Handle, Registration>,
    keys: HashMap<Key, Handle>,
    /// An index for finding the live MRs that overlap an address range. It holds the end of each MR
    /// by its start and handle, and the length of the longest MR so far.
    extents: (BTreeMap<(u64, Handle), u64>, u64),
    /// The object that each thread's latest call was made on, by thread id.
    pub call_targets: HashMap<u32, Handle>,
    pub blocked_threads: HashMap<u32, BlockedThread>,
    pub scatter_ranges: ScatterRanges,
    /// The QPs that have snapshots of send buffers.
    pub qps_with_snapshots: BTreeSet<Qpn>,
    /// When the process polled a receive or took a completion event.
    pub receive_times: Timestamps,
    /// When the process posted to a send queue.
    pub send_times: Timestamps,
    /// Counts the polled completions that may have carried a reply from a peer.
    pub replies: u64,
    /// The SRQs that have run out of receives since their limit event.
    pub empty_srqs: BTreeSet<Handle>,
    /// The latest fork that left the adapter using stale pages.
    pub forked: Option<CallSite>,
    pub faults: InjectedFaults,
}

pub struct Object {
    pub name: &'static str,
    pub kind: ObjectKind,
    /// The objects that this one depends on. The last is its context.
    pub uses: Vec<Handle>,
    pub epoch: u64,
    pub created: CallSite,
    pub destroyed: Option<CallSite>,
    /// How many completion events (index 0) and asynchronous events (index 1) are unacknowledged.
    pub unacknowledged: [u64; 2],
    pub last_event: Option<CallSite>,
}

impl Object {
    /// The object's name in a finding, such as "QP 0x008000" or "CQ".
    pub fn title(&self) -> String {
        match self.kind {
            ObjectKind::Qp { qpn, .. } => format!("QP {qpn}"),
            _ => self.name.into(),
        }
    }

    /// The stack labels of the calls that create and destroy this kind of object.
    pub fn labels(&self) -> (&'static str, &'static str) {
        match self.kind {
            ObjectKind::Region(_) => ("registered", "deregistered"),
            ObjectKind::Context => ("opened", "closed"),
            _ => ("created", "destroyed"),
        }
    }
}

pub struct Registration {
    pub region: Region,
    pub is_live: bool,
    pub stale_ranges: Vec<StaleRange>,
    /// The QP and the sequence number of the latest request that used the MR.
    pub last_use: Option<(Qpn, u64)>,
}

impl Registration {
    /// Translates an address range of the MR to virtual addresses. Returns `None` if the range is
    /// outside the MR, or if the MR has no pinned pages.
    pub fn locate(&self, address: u64, len: u64) -> Option<Range<u64>> {
        match self.region.locate(address, len)? {
            Backing::Pages(start) | Backing::Extents(start) | Backing::Moving(start) => {
                Some(start..start + len)
            }
            Backing::OnDemand(_) | Backing::Null => None,
        }
    }

    pub fn addresses(&self) -> Option<Range<u64>> {
        self.locate(self.region.start, self.region.len)
    }
}

pub struct Qp {
    pub handle: Handle,
    pub qp_type: QpType,
    pub signals_all: bool,
    pub srq: Option<Handle>,
    pub connection: Connection,
    /// How many requests have ever been posted, which is also the latest one's sequence number.
    pub posted: u64,
    /// The thread that posted last, and how often the posting thread has changed.
    pub poster: (u32, u64),
}

/// The part of a QP's state that a move to RESET clears.
#[derive(Default)]
pub struct Connection {
    /// The state that the program last moved the QP to, or knows it to be in.
    pub state: Option<QpState>,
    pub attributes: QpAttributes,
    /// The `ibv_modify_qp` calls whose attributes are still in effect, oldest first.
    changes: Vec<(AttributeMask, CallSite)>,
    /// The requests whose completions have not been polled, oldest first.
    pub requests: VecDeque<Request>,
    pub snapshots: VecDeque<Snapshot>,
    /// Whether any work request has succeeded, which shows that the QP was connected correctly.
    pub has_worked: bool,
    /// The sequence number of the request that is in RNR retry, and when its wait began.
    pub rnr_wait: Option<(u64, u64)>,
    /// Whether another finding already explains this QP's failed receive.
    pub is_explained: bool,
}

impl Connection {
    /// The call that last set `attribute`.
    pub fn set_at(&self, attribute: AttributeMask) -> Option<&CallSite> {
        self.changes
            .iter()
            .rfind(|(mask, _)| mask.intersects(attribute))
            .map(|(_, site)| site)
    }

    pub fn change(&mut self, change: &QpChange, to: QpState, site: &CallSite) {
        self.state = Some(to);
        self.attributes.update(&change.attributes, change.mask);
        self.changes
            .retain(|(mask, _)| !change.mask.contains(*mask));
        self.changes.push((change.mask, site.clone()));
    }
}

impl Qp {
    /// The number and the address of the QP or XRC SRQ that a request is sent to.
    pub fn responder(&self, request: &SendRequest) -> (Qpn, Option<AddressVector>) {
        let attributes = &self.connection.attributes;
        match request.destination {
            Destination::Connected => (attributes.dest_qpn, Some(attributes.address)),
            Destination::Srq(number) => (number, Some(attributes.address)),
            Destination::Datagram(datagram) => (datagram.qpn, Some(datagram.address)),
        }
    }

    /// Describes a request, as in "RC QP 0x008000 to QP 0x008001, wr_id 0x7".
    pub fn describe(&self, wqe: &PendingWqe<'_>) -> String {
        let PendingWqe { qpn, request, .. } = wqe;
        let (qp_type, (peer, _)) = (self.qp_type, self.responder(request));
        format!("{qp_type} QP {qpn} to QP {peer}, wr_id {:#x}", request.id)
    }

    /// The index in `requests` of a WQE that the device is executing.
    pub fn position(&self, wqe: &PendingWqe<'_>) -> Option<usize> {
        let requests = &self.connection.requests;
        let is_it = |request: &Request| {
            request.id == wqe.request.id && request.opcode == wqe.request.operation.opcode()
        };
        let counted = requests.len().checked_sub(wqe.later + 1);
        counted
            .filter(|at| is_it(&requests[*at]))
            .or_else(|| requests.iter().position(is_it))
    }
}

/// A send work request that has been posted.
pub struct Request {
    /// The request's sequence number on its QP, from 1.
    pub number: u64,
    pub id: u64,
    pub opcode: CompletionOpcode,
    pub site: CallSite,
    pub sges: Box<[PostedSge]>,
    /// The rkey and the address of a one-sided request.
    pub target: Option<(Key, u64)>,
    pub is_signaled: bool,
    pub has_failed: bool,
    /// The value of [`Program::replies`] when the request was posted.
    pub replies: u64,
}

/// A QP's receive queue, or an SRQ.
#[derive(Default)]
pub struct Receives {
    pub posted: VecDeque<Receive>,
    pub depth: u32,
    pub last_post: Option<CallSite>,
    pub limit: SrqLimitState,
}

pub struct Receive {
    pub id: u64,
    pub site: CallSite,
    pub sges: Box<[PostedSge]>,
}

impl Receive {
    pub fn room(&self) -> u64 {
        self.sges
            .iter()
            .map(|entry| u64::from(entry.sge.length))
            .sum()
    }
}

/// One SGE, with the MR and the virtual addresses that it referred to when it was posted.
pub struct PostedSge {
    pub sge: Sge,
    pub region: Option<Handle>,
    pub addresses: Option<Range<u64>>,
    /// Whether the SGE is counted in [`Program::scatter_ranges`].
    pub is_claimed: bool,
}

impl PostedSge {
    pub fn describe(&self) -> String {
        let Sge { addr, length, lkey } = self.sge;
        format!("{} at {addr:#x}, lkey {lkey}", counted(length, "byte"))
    }
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Program {
    pub fn create(
        &mut self,
        handle: Handle,
        name: &'static str,
        kind: ObjectKind,
        uses: &[Handle],
        call: &Call,
    ) {
        self.forget(handle);
        let queue = |depth| Receives {
            depth,
            ..Receives::default()
        };
        match kind {
            ObjectKind::Context => self.contexts += 1,
            ObjectKind::Qp {
                qp_type: QpType::XrcReceive,
                ..
            }
            | ObjectKind::Pd
            | ObjectKind::Other => {}
            ObjectKind::Qp {
                qpn,
                qp_type,
                signals_all,
                receives,
                srq,
            } => {
                let connection = Connection::default();
                self.qps.insert(
                    qpn,
                    Qp {
                        handle,
                        qp_type,
                        signals_all,
                        srq,
                        connection,
                        posted: 0,
                        poster: (0, 0),
                    },
                );
                self.receives.insert(handle, queue(receives));
                // A process with several devices has several blocks. Only the latest is tracked.
                let is_new = self.block.replace(qpn.block()) != Some(qpn.block());
                if is_new
                    && self
                        .live(|object| matches!(object.kind, ObjectKind::Qp { .. }))
                        .len()
                        <= 1
                {
                    self.block_since = call.now;
                }
            }
            ObjectKind::Srq { depth, xrc } => {
                self.receives.insert(handle, queue(depth));
                self.xrc_srqs.extend(xrc.map(|xrc| (handle, xrc)));
            }
            ObjectKind::Region(region) => {
                let registration = Registration {
                    region,
                    is_live: true,
                    stale_ranges: Vec::new(),
                    last_use: None,
                };
                if let Some(Range { start, end }) = registration.addresses() {
                    self.extents.0.insert((start, handle), end);
                    self.extents.1 = self.extents.1.max(end - start);
                }
                self.keys.extend(
                    [region.lkey, region.rkey]
                        .into_iter()
                        .flatten()
                        .map(|key| (key, handle)),
                );
                self.regions.insert(handle, registration);
            }
        }
        let object = Object {
            name,
            kind,
            uses: uses.into(),
            epoch: call.epoch,
            created: call.site.clone(),
            destroyed: None,
            unacknowledged: [0; 2],
            last_event: None,
        };
        self.objects.insert(handle, object);
    }

    pub fn destroy(&mut self, handle: Handle, site: &CallSite) {
        let Some(object) = self.objects.get_mut(&handle) else {
            return;
        };
        object.destroyed = Some(site.clone());
        self.recently_destroyed.push_back((handle, object.epoch));
        match object.kind {
            ObjectKind::Context => self.contexts -= 1,
            ObjectKind::Qp { qpn, .. } => self.discard_work(qpn),
            _ => {}
        }
        self.end_registration(handle);
        for mut receive in self.receives.remove(&handle).unwrap_or_default().posted {
            self.scatter_ranges.release(&mut receive.sges);
        }
        self.xrc_srqs.remove(&handle);
        self.empty_srqs.remove(&handle);
        if self.recently_destroyed.len() > MAX_DESTROYED
            && let Some((oldest, epoch)) = self.recently_destroyed.pop_front()
            && self
                .objects
                .get(&oldest)
                .is_some_and(|object| object.epoch == epoch)
        {
            self.forget(oldest);
        }
    }

    fn end_registration(&mut self, handle: Handle) {
        if let Some(registration) = self.regions.get_mut(&handle) {
            registration.is_live = false;
            registration
                .addresses()
                .map(|addresses| self.extents.0.remove(&(addresses.start, handle)));
        }
    }

    fn forget(&mut self, handle: Handle) {
        self.end_registration(handle);
        self.regions.remove(&handle);
        match self.objects.remove(&handle).map(|object| object.kind) {
            Some(ObjectKind::Qp { qpn, .. })
                if self.qps.get(&qpn).is_some_and(|qp| qp.handle == handle) =>
            {
                self.qps.remove(&qpn);
            }
            Some(ObjectKind::Region(region)) => {
                for key in [region.lkey, region.rkey].into_iter().flatten() {
                    if self.keys.get(&key) == Some(&handle) {
                        self.keys.remove(&key);
                    }
                }
            }
            _ => {}
        }
    }

    /// Notes that a QP will move no more data, so the program owns its buffers again. All of an
    /// SRQ's buffers are released, because it is not known which of them the QP has taken.
    pub fn stop_work(&mut self, qpn: Qpn) {
        let Some(qp) = self.qps.get_mut(&qpn) else {
            return;
        };
        qp.connection.snapshots.clear();
        let queue = self.receives.get_mut(&qp.srq.unwrap_or(qp.handle));
        let receives = queue.into_iter().flat_map(|queue| &mut queue.posted);
        let requests = qp
            .connection
            .requests
            .iter_mut()
            .map(|request| &mut request.sges);
        for sges in requests.chain(receives.map(|receive| &mut receive.sges)) {
            self.scatter_ranges.release(sges);
        }
    }

    /// Drops a QP's outstanding work requests, which will never complete.
    pub fn discard_work(&mut self, qpn: Qpn) {
        self.stop_work(qpn);
        if let Some(qp) = self.qps.get_mut(&qpn) {
            qp.connection.requests = VecDeque::new();
            self.receives
                .entry(qp.handle)
                .and_modify(|queue| queue.posted.clear());
        }
    }

    /// The QP of this number, unless it has been destroyed.
    pub fn live_qp(&self, qpn: Qpn) -> Option<&Qp> {
        self.qps
            .get(&qpn)
            .filter(|qp| self.receives.contains_key(&qp.handle))
    }

    pub fn qp_of(&self, handle: Handle) -> Option<&Qp> {
        match self.objects.get(&handle)?.kind {
            ObjectKind::Qp { qpn, .. } => self.qps.get(&qpn),
            _ => None,
        }
    }

    /// The queue that a QP receives from, or the XRC SRQ of that number.
    pub fn queue_of(&self, qpn: Qpn) -> Option<Handle> {
        let xrc = || {
            Some(
                *self
                    .xrc_srqs
                    .iter()
                    .find(|(_, (number, _))| *number == qpn)?
                    .0,
            )
        };
        let qp = self
            .qps
            .get(&qpn)
            .filter(|qp| qp.qp_type != QpType::XrcSend);
        qp.map(|qp| qp.srq.unwrap_or(qp.handle)).or_else(xrc)
    }

    /// The region that has, or had, this key.
    pub fn region(&self, key: Key) -> Option<(&Object, &Registration)> {
        let handle = self.keys.get(&key)?;
        self.objects.get(handle).zip(self.regions.get(handle))
    }

    pub fn regions_in(&self, addresses: &Range<u64>) -> impl Iterator<Item = Handle> {
        let (extents, longest) = &self.extents;
        let key = |address| (address, Handle::default());
        let near = extents.range(
            key(addresses.start.saturating_sub(*longest))..key(addresses.end.max(addresses.start)),
        );
        near.filter(|(_, end)| addresses.start < **end)
            .map(|((_, handle), _)| *handle)
    }

    /// Resolves the non-empty SGEs of a list.
    pub fn resolve_sges(&self, list: &[Sge]) -> Box<[PostedSge]> {
        let entry = |sge: &Sge| {
            let found = self
                .keys
                .get(&sge.lkey)
                .and_then(|handle| self.regions.get_key_value(handle));
            let live = found.filter(|(_, registration)| registration.is_live);
            PostedSge {
                sge: *sge,
                region: live.map(|(handle, _)| *handle),
                addresses: live
                    .and_then(|(_, registration)| registration.locate(sge.addr, sge.length.into())),
                is_claimed: false,
            }
        };
        list.iter()
            .filter(|sge| sge.length > 0)
            .map(entry)
            .collect()
    }

    /// The title of a live object, and the call that created it.
    pub fn origin(&self, handle: Handle) -> Option<(String, CallSite)> {
        let object = self
            .objects
            .get(&handle)
            .filter(|object| object.destroyed.is_none())?;
        Some((object.title(), object.created.clone()))
    }

    pub fn created(&self, handle: Handle) -> Option<&CallSite> {
        Some(&self.objects.get(&handle)?.created)
    }

    /// The live objects that use `handle`, oldest first.
    pub fn users(&self, handle: Handle) -> Vec<&Object> {
        self.live(|object| object.uses.contains(&handle))
    }

    pub fn live(&self, wanted: impl Fn(&Object) -> bool) -> Vec<&Object> {
        let live = self
            .objects
            .values()
            .filter(|object| object.destroyed.is_none());
        let mut found: Vec<_> = live.filter(|object| wanted(object)).collect();
        found.sort_by_key(|object| object.epoch);
        found
    }
}
