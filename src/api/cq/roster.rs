//! The part of a CQ that its QPs share: the C object, and a seat for each queue that completes there.
//!
//! A seat reserves entries, so the CQ cannot overrun. It outlasts its QP until the CQ has been seen
//! empty, so an entry always finds the queue that it is of.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use slab::Slab;

use super::bell::Bell;
use crate::api::monitor::{Watched, set_nonblocking};
use crate::api::sys::{Owned, done, made};
use crate::api::watch::Deadline;
use crate::api::work::{Reader, Ring, Ticket, Writer};
use crate::api::{Completion, Device, Error, ObjectId, Result, Subject, qp, srq};
use softverbs_abi::*;
use softverbs_os::lock;

/// How long a dropped QP waits to hear of its last receive. Some drivers never say.
const LINGER: Duration = Duration::from_secs(1);

pub struct Core {
    pub id: ObjectId,
    bell: Bell,
    raw: Owned<ibv_cq, Owned<ibv_comp_channel, Device>>,
    has_chores: AtomicBool,
    roster: Mutex<Roster>,
}

#[derive(Default)]
struct Roster {
    depth: u32,
    reserved: u64,
    seats: Slab<Occupant>,
    /// Each with the number of its seats.
    srqs: Vec<(Arc<srq::Core>, usize)>,
    /// The seats whose QPs have been destroyed.
    ended: VecDeque<u32>,
    /// The QPs that receive from an SRQ, by their numbers.
    sharers: BTreeMap<u32, Sharer>,
    /// QPs that were dropped. Destroying one takes its entries out of the CQ, so that must be seen
    /// empty first. One of an SRQ has the time from which it has waited for its last receive.
    lingering: VecDeque<(Arc<qp::Core>, Option<Instant>)>,
    /// It takes no more sharers.
    is_closing: bool,
    /// Nobody will poll again.
    is_closed: bool,
}

struct Sharer {
    seat: u32,
    id: ObjectId,
    qp: Weak<qp::Core>,
}

enum Occupant {
    /// The reader is here until the poller takes it.
    Queue { depth: u32, reader: Option<Reader> },
    Shared {
        srq: ObjectId,
        /// That of its QP, once that is made.
        number: Option<u32>,
    },
}

pub enum Chore {
    /// The lingering QP with this index.
    Release(usize),
    /// The first of the ended seats.
    Vacate(u32),
}

/// A parent of a QP: dropping it says that the QP is gone.
pub struct Seat {
    pub cq: Arc<Core>,
    pub number: u32,
    /// If the QP cannot be destroyed, this keeps what it has in flight.
    ring: Option<Arc<Ring>>,
}

impl Core {
    pub(super) fn new(device: &Device, depth: u32, vector: u32) -> Result<Arc<Self>> {
        let (verbs, context) = (device.verbs(), device.context().as_ptr());
        let (entries, vector) = (depth as c_int, vector as c_int);
        // SAFETY: each object is live, and is kept by the one that is made on it.
        let raw = unsafe {
            let channel = made(
                "ibv_create_comp_channel",
                (verbs.ibv_create_comp_channel)(context),
            )?;
            let channel = Owned::new(channel, verbs.ibv_destroy_comp_channel, device.clone());
            let cq = (verbs.ibv_create_cq)(context, entries, null_mut(), channel.as_ptr(), vector);
            Owned::new(made("ibv_create_cq", cq)?, verbs.ibv_destroy_cq, channel)
        };
        // SAFETY: the channel is live, and its descriptor open, for as long as `raw` is.
        let channel = unsafe { BorrowedFd::borrow_raw((*raw.parents().as_ptr()).fd) };
        set_nonblocking(channel)?;
        let core = Arc::new(Self {
            bell: Bell::beside(channel)?,
            id: ObjectId::new(),
            raw,
            has_chores: AtomicBool::new(false),
            roster: Mutex::new(Roster {
                depth,
                ..Roster::default()
            }),
        });
        device.monitor().watch(core.as_ptr(), &core);
        Ok(core)
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }

    pub(super) fn channel(&self) -> *mut ibv_comp_channel {
        self.raw.parents().as_ptr()
    }

    pub fn device(&self) -> &Device {
        self.raw.parents().parents()
    }

    /// A seat for a queue of `depth` of the QP `qp`, and the QP's end of that queue.
    pub fn seat_queue(self: &Arc<Self>, qp: ObjectId, depth: u32) -> Result<(Seat, Writer)> {
        let mut roster = lock(&self.roster);
        self.reserve(&mut roster, depth)?;
        let (writer, reader) = Ring::of(qp, depth);
        let reader = Some(reader);
        let seat = Seat {
            cq: Arc::clone(self),
            number: roster.seats.insert(Occupant::Queue { depth, reader }) as u32,
            ring: Some(Arc::clone(writer.ring())),
        };
        Ok((seat, writer))
    }

    /// A seat for a QP that receives from `srq`.
    pub fn seat_shared(self: &Arc<Self>, srq: &Arc<srq::Core>) -> Result<Seat> {
        let mut roster = lock(&self.roster);
        match roster.srqs.iter_mut().find(|(known, _)| known.id == srq.id) {
            Some((_, seats)) => *seats += 1,
            None => {
                self.reserve(&mut roster, srq.depth)?;
                roster.srqs.push((Arc::clone(srq), 1));
            }
        }
        Ok(Seat {
            cq: Arc::clone(self),
            number: roster.seats.insert(Occupant::Shared {
                srq: srq.id,
                number: None,
            }) as u32,
            ring: None,
        })
    }

    fn reserve(&self, roster: &mut Roster, entries: u32) -> Result<()> {
        let needed = roster.reserved + u64::from(entries);
        if needed > roster.depth.into() {
            let most = self.device().limits().completion_queue_depth;
            Error::check(
                "the depth of a completion queue's queues together",
                needed,
                most,
            )?;
            let depth = (needed + needed / 2).min(most.into()) as u32;
            // SAFETY: the CQ is live.
            let resized =
                unsafe { (self.device().verbs().ibv_resize_cq)(self.as_ptr(), depth as _) };
            done("ibv_resize_cq", resized)?;
            roster.depth = depth;
        }
        roster.reserved = needed;
        Ok(())
    }

    /// Names the QP of a seat that `seat_shared` gave.
    pub fn enrol(&self, seat: u32, qp: &Arc<qp::Core>) -> Result<()> {
        let mut roster = lock(&self.roster);
        if roster.is_closing {
            return Err(Error::invalid("the completion queue", "has been dropped"));
        }
        if let Occupant::Shared { number, .. } = &mut roster.seats[seat as usize] {
            *number = Some(qp.number);
        }
        let sharer = Sharer {
            seat,
            id: qp.id,
            qp: Arc::downgrade(qp),
        };
        roster.sharers.insert(qp.number, sharer);
        Ok(())
    }

    /// Wakes the poller, if a QP lingers.
    pub fn remind(&self) {
        if !lock(&self.roster).lingering.is_empty() {
            self.bell.ring();
        }
    }

    pub(super) fn bell(&self) -> &Bell {
        &self.bell
    }

    /// The roster is locked.
    fn announce_chore(&self) {
        self.has_chores.store(true, Relaxed);
        self.bell.ring();
    }

    #[inline]
    pub(super) fn has_chores(&self) -> bool {
        self.has_chores.load(Relaxed)
    }

    pub(super) fn next_chore(&self) -> Option<Chore> {
        let roster = lock(&self.roster);
        if let Some(seat) = roster.ended.front() {
            return Some(Chore::Vacate(*seat));
        }
        self.has_chores.store(!roster.lingering.is_empty(), Relaxed);
        let due = roster.lingering.iter().position(|(qp, since)| {
            since.is_none_or(|since| qp.has_last_receive() || since.elapsed() > LINGER)
        });
        due.map(Chore::Release)
    }

    pub(super) fn release(&self, index: usize) {
        // Its seats take the lock.
        let qp = lock(&self.roster).lingering.remove(index);
        drop(qp);
    }

    pub(super) fn vacate(&self) {
        let mut roster = lock(&self.roster);
        if let Some(seat) = roster.ended.pop_front() {
            roster.remove(seat);
        }
    }

    pub(super) fn take_reader(&self, seat: u32) -> Option<Reader> {
        match lock(&self.roster).seats.get_mut(seat as usize)? {
            Occupant::Queue { reader, .. } => reader.take(),
            Occupant::Shared { .. } => None,
        }
    }

    pub(super) fn end_shared_receive(&self, wc: &ibv_wc) -> Option<Completion> {
        let Ticket::Shared { srq, place } = Ticket::from_c(wc.wr_id) else {
            return None;
        };
        let roster = lock(&self.roster);
        let mut known = roster.srqs.iter().map(|(known, _)| known);
        let srq = Arc::clone(known.find(|known| u64::from(known.id) == srq)?);
        let sharer = roster.sharers.get(&wc.qp_num);
        let queue_pair = sharer.map_or(ObjectId::NONE, |qp| qp.id);
        drop(roster);
        // SAFETY: the entry is that receive's.
        unsafe { srq.end(place, queue_pair, wc) }
    }

    /// Fails the QPs that receive from an SRQ, and waits until they take no more from it.
    pub(super) fn stop_sharers(&self) {
        let mut roster = lock(&self.roster);
        roster.is_closing = true;
        let sharers = roster.sharers.values();
        let mut qps: Vec<_> = sharers.filter_map(|sharer| sharer.qp.upgrade()).collect();
        drop(roster);
        qps.retain(|qp| qp.fail().is_ok());
        let deadline = Deadline::after(LINGER);
        for qp in qps {
            let _ = qp.wait_for_last_receive(deadline);
        }
    }

    /// How many entries to poll to be sure of those that SRQs have here now.
    pub(super) fn shared_receives(&self) -> u64 {
        let roster = lock(&self.roster);
        if roster.srqs.is_empty() {
            0
        } else {
            roster.reserved
        }
    }

    pub(super) fn close(&self) {
        let mut roster = lock(&self.roster);
        roster.is_closed = true;
        while let Some(seat) = roster.ended.pop_front() {
            roster.remove(seat);
        }
        let lingering = std::mem::take(&mut roster.lingering);
        drop(roster);
        drop(lingering);
    }
}

impl Roster {
    fn remove(&mut self, seat: u32) {
        let entries = match self.seats.remove(seat as usize) {
            Occupant::Queue { depth, .. } => depth,
            Occupant::Shared { srq, number } => {
                // A later QP may have the number by now.
                if let Some(number) = number
                    && self.sharers.get(&number).is_some_and(|qp| qp.seat == seat)
                {
                    self.sharers.remove(&number);
                }
                let at = self.srqs.iter().position(|(known, _)| known.id == srq);
                let at = at.expect("a seat keeps its SRQ listed");
                self.srqs[at].1 -= 1;
                match self.srqs[at].1 {
                    0 => self.srqs.swap_remove(at).0.depth,
                    _ => 0,
                }
            }
        };
        self.reserved -= u64::from(entries);
    }
}

impl Seat {
    /// Keeps its QP, which has failed, while the CQ may have entries for this seat.
    pub fn linger(&self, qp: &Arc<qp::Core>) {
        let mut roster = lock(&self.cq.roster);
        if !roster.is_closed && !self.ring.as_deref().is_some_and(Ring::is_empty) {
            let since = self.ring.is_none().then(Instant::now);
            roster.lingering.push_back((Arc::clone(qp), since));
            self.cq.announce_chore();
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut roster = lock(&self.cq.roster);
        if roster.is_closed {
            roster.remove(self.number);
        } else {
            roster.ended.push_back(self.number);
            self.cq.announce_chore();
        }
    }
}

impl Watched for Core {
    fn subject(&self) -> Subject {
        Subject::CompletionQueue(self.id)
    }
}

impl AsFd for Core {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl AsRawFd for Core {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
