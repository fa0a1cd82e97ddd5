//! What the rules remember of a program: its objects, and the work that it has not seen end.
//!
//! All of it is bounded by the program's own objects and queue depths, not by its traffic.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;

use super::rules::buffers::{Landing, Moments, Watch};
use super::rules::events::Sleeper;
use super::rules::injected::Faults;
use super::rules::queues::Limit;
use super::rules::stale::Hole;
use softverbs_model::text::counted;
use softverbs_model::trace::{Handle, ObjectKind, PendingWqe};
use softverbs_model::transition::QpChange;
use softverbs_model::{
    AddressVector, AttributeMask, Backing, CompletionOpcode, Destination, Key, QpAttributes,
    QpState, QpType, Qpn, QpnBlock, Region, SendRequest, Sge,
};
use softverbs_os::stack::CallSite;

/// How many destroyed objects are remembered.
const GRAVES: usize = 4096;

/// The circumstances of an event.
pub struct Call {
    pub site: CallSite,
    pub thread: u32,
    /// Nanoseconds on the host's clock.
    pub now: u64,
    /// Orders the creation of objects, and changes of the memory map.
    pub epoch: u64,
}

#[derive(Default)]
pub struct Program {
    /// The live ones, and those in `graves`.
    pub objects: HashMap<Handle, Object>,
    graves: VecDeque<(Handle, u64)>,
    pub contexts: usize,
    /// Where its QP numbers come from.
    pub block: Option<QpnBlock>,
    pub block_since: u64,
    pub qps: HashMap<Qpn, Qp>,
    /// By their QP or SRQ.
    pub receives: HashMap<Handle, Receives>,
    /// The number and the CQ of each XRC SRQ.
    pub xrc_srqs: HashMap<Handle, (Qpn, Handle)>,
    pub regions: HashMap<Handle, Registration>,
    keys: HashMap<Key, Handle>,
    /// The end of each live region of pages, by its start, and the greatest length there has been.
    extents: (BTreeMap<(u64, Handle), u64>, u64),
    /// The object that each thread has named last.
    pub subjects: HashMap<u32, Handle>,
    pub sleepers: HashMap<u32, Sleeper>,
    pub landing: Landing,
    /// The QPs that have watches.
    pub watching: BTreeSet<Qpn>,
    /// When it learned that a message had come, and when it posted one.
    pub heard: Moments,
    pub spoke: Moments,
    /// Counts the completions that may have brought word from a peer.
    pub replies: u64,
    /// The SRQs that have no receives left, after their limit event.
    pub dry: BTreeSet<Handle>,
    /// The last fork that left the adapter on stale pages.
    pub forked: Option<CallSite>,
    pub faults: Faults,
}

pub struct Object {
    pub name: &'static str,
    pub shape: ObjectKind,
    pub uses: Vec<Handle>,
    pub epoch: u64,
    pub created: CallSite,
    pub destroyed: Option<CallSite>,
    /// The completion events and the asynchronous ones that it has yet to acknowledge.
    pub unacknowledged: [u64; 2],
    pub last_event: Option<CallSite>,
}

impl Object {
    /// Such as "QP 0x008000", or "CQ".
    pub fn title(&self) -> String {
        match self.shape {
            ObjectKind::Qp { qpn, .. } => format!("QP {qpn}"),
            _ => self.name.into(),
        }
    }

    /// The labels of its first and last calls.
    pub fn verbs(&self) -> (&'static str, &'static str) {
        match self.shape {
            ObjectKind::Region(_) => ("registered", "deregistered"),
            ObjectKind::Context => ("opened", "closed"),
            _ => ("created", "destroyed"),
        }
    }
}

pub struct Registration {
    pub region: Region,
    pub is_live: bool,
    pub holes: Vec<Hole>,
    /// The QP and the number of the last request that named it.
    pub last_use: Option<(Qpn, u64)>,
}

impl Registration {
    /// Where the bytes that a request names lie in this process, if they are pinned pages of the region.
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
    /// How many requests it has taken. Those in `requests` are the last of them.
    pub posted: u64,
    /// The thread that posted last, and how often that has changed.
    pub poster: (u32, u64),
}

/// What a move to RESET forgets.
#[derive(Default)]
pub struct Connection {
    /// The state that the program has asked for, or knows of.
    pub state: Option<QpState>,
    pub attributes: QpAttributes,
    /// The calls whose attributes still hold, oldest first.
    changes: Vec<(AttributeMask, CallSite)>,
    pub requests: VecDeque<Request>,
    pub watches: VecDeque<Watch>,
    /// Whether any work has succeeded, which shows that it was set up rightly.
    pub has_worked: bool,
    /// The request that waits for a receive, and since when.
    pub starved: Option<(u64, u64)>,
    /// Whether a finding covers the receive that has failed.
    pub is_explained: bool,
}

impl Connection {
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
    /// The QP or XRC SRQ that a request is for, and its address.
    pub fn responder(&self, request: &SendRequest) -> (Qpn, Option<AddressVector>) {
        let attributes = &self.connection.attributes;
        match request.destination {
            Destination::Connected => (attributes.dest_qpn, Some(attributes.address)),
            Destination::Srq(number) => (number, Some(attributes.address)),
            Destination::Datagram(datagram) => (datagram.qpn, Some(datagram.address)),
        }
    }

    /// Such as "RC QP 0x008000 to QP 0x008001, wr_id 0x7".
    pub fn describe(&self, attempt: &PendingWqe<'_>) -> String {
        let PendingWqe { qpn, request, .. } = attempt;
        let (qp_type, (peer, _)) = (self.qp_type, self.responder(request));
        format!("{qp_type} QP {qpn} to QP {peer}, wr_id {:#x}", request.id)
    }

    /// The place in `requests` of one that the device is working on.
    pub fn position(&self, attempt: &PendingWqe<'_>) -> Option<usize> {
        let requests = &self.connection.requests;
        let is_it = |request: &Request| {
            request.id == attempt.request.id && request.opcode == attempt.request.operation.opcode()
        };
        let counted = requests.len().checked_sub(attempt.later + 1);
        counted
            .filter(|at| is_it(&requests[*at]))
            .or_else(|| requests.iter().position(is_it))
    }
}

pub struct Request {
    pub number: u64,
    pub id: u64,
    pub opcode: CompletionOpcode,
    pub site: CallSite,
    pub pieces: Box<[Piece]>,
    /// The rkey and the address of a one-sided request.
    pub target: Option<(Key, u64)>,
    pub is_signaled: bool,
    pub has_failed: bool,
    /// [`Program::replies`] when it was posted.
    pub replies: u64,
}

#[derive(Default)]
pub struct Receives {
    pub posted: VecDeque<Receive>,
    pub depth: u32,
    pub last_post: Option<CallSite>,
    pub limit: Limit,
}

pub struct Receive {
    pub id: u64,
    pub site: CallSite,
    pub pieces: Box<[Piece]>,
}

impl Receive {
    pub fn room(&self) -> u64 {
        self.pieces
            .iter()
            .map(|piece| u64::from(piece.sge.length))
            .sum()
    }
}

/// One entry of a list, as it stood when it was posted.
pub struct Piece {
    pub sge: Sge,
    pub region: Option<Handle>,
    pub addresses: Option<Range<u64>>,
    /// Whether it has a share in [`Program::landing`].
    pub is_landing: bool,
}

impl Piece {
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
        shape: ObjectKind,
        uses: &[Handle],
        call: &Call,
    ) {
        self.forget(handle);
        let queue = |depth| Receives {
            depth,
            ..Receives::default()
        };
        match shape {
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
                // With several devices it has several, and the latest counts.
                let is_new = self.block.replace(qpn.block()) != Some(qpn.block());
                if is_new
                    && self
                        .live(|object| matches!(object.shape, ObjectKind::Qp { .. }))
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
                    holes: Vec::new(),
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
            shape,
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
        self.graves.push_back((handle, object.epoch));
        match object.shape {
            ObjectKind::Context => self.contexts -= 1,
            ObjectKind::Qp { qpn, .. } => self.discard_work(qpn),
            _ => {}
        }
        self.end_registration(handle);
        for mut receive in self.receives.remove(&handle).unwrap_or_default().posted {
            self.landing.release(&mut receive.pieces);
        }
        self.xrc_srqs.remove(&handle);
        self.dry.remove(&handle);
        if self.graves.len() > GRAVES
            && let Some((oldest, epoch)) = self.graves.pop_front()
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
        match self.objects.remove(&handle).map(|object| object.shape) {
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

    /// A QP moves no more bytes, so its buffers are the program's again. Of an SRQ's, it is not known
    /// which it has taken.
    pub fn stop_work(&mut self, qpn: Qpn) {
        let Some(qp) = self.qps.get_mut(&qpn) else {
            return;
        };
        qp.connection.watches.clear();
        let queue = self.receives.get_mut(&qp.srq.unwrap_or(qp.handle));
        let receives = queue.into_iter().flat_map(|queue| &mut queue.posted);
        let requests = qp
            .connection
            .requests
            .iter_mut()
            .map(|request| &mut request.pieces);
        for pieces in requests.chain(receives.map(|receive| &mut receive.pieces)) {
            self.landing.release(pieces);
        }
    }

    /// A QP's work ends without completions.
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
        match self.objects.get(&handle)?.shape {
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

    /// The non-empty entries of a list.
    pub fn pieces(&self, list: &[Sge]) -> Box<[Piece]> {
        let piece = |sge: &Sge| {
            let found = self
                .keys
                .get(&sge.lkey)
                .and_then(|handle| self.regions.get_key_value(handle));
            let live = found.filter(|(_, registration)| registration.is_live);
            Piece {
                sge: *sge,
                region: live.map(|(handle, _)| *handle),
                addresses: live
                    .and_then(|(_, registration)| registration.locate(sge.addr, sge.length.into())),
                is_landing: false,
            }
        };
        list.iter()
            .filter(|sge| sge.length > 0)
            .map(piece)
            .collect()
    }

    /// The title of a live object, and where it was made.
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
