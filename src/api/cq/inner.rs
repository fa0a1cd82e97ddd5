//! The state that a CQ shares with its QPs: the C object, and a table with a member for each queue
//! that completes there.
//!
//! Each member reserves CQEs, so the CQ cannot overrun. A member stays after its QP is destroyed
//! until the CQ has been seen empty, so every CQE finds its queue.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use slab::Slab;

use super::wakeup::Wakeup;
use crate::api::monitor::{EventTarget, set_nonblocking};
use crate::api::sys::{Owned, check_ptr, check_status};
use crate::api::watch::Deadline;
use crate::api::work::{Reader, Ring, WrId, Writer};
use crate::api::{Completion, Device, Error, ObjectId, Result, Subject, qp, srq};
use softverbs_abi::*;
use softverbs_os::lock;

/// How long a dropped QP waits for `IBV_EVENT_QP_LAST_WQE_REACHED`. Some drivers never raise it.
const LAST_WQE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct CqInner {
    pub id: ObjectId,
    wakeup: Wakeup,
    raw: Owned<ibv_cq, Owned<ibv_comp_channel, Device>>,
    has_cleanup: AtomicBool,
    members: Mutex<Members>,
}

#[derive(Default)]
struct Members {
    depth: u32,
    reserved: u64,
    table: Slab<Member>,
    /// The SRQs that members receive from, each with the number of those members.
    srqs: Vec<(Arc<srq::SrqInner>, usize)>,
    /// The members whose QPs have been destroyed.
    destroyed: VecDeque<u32>,
    /// The QPs that receive from an SRQ, by their numbers.
    srq_users: BTreeMap<u32, SrqUser>,
    /// QPs that were dropped but not yet destroyed. Destroying a QP removes its CQEs, so the CQ
    /// must be seen empty first. A QP with an SRQ also waits for its last-WQE event, and has the
    /// time at which that wait began.
    draining: VecDeque<(Arc<qp::QpInner>, Option<Instant>)>,
    /// Whether the CQ is being dropped, and so accepts no more QPs with an SRQ.
    is_closing: bool,
    /// Whether the CQ has been dropped, and so will not be polled again.
    is_closed: bool,
}

struct SrqUser {
    member: u32,
    id: ObjectId,
    qp: Weak<qp::QpInner>,
}

enum Member {
    /// A QP's own queue. The reader stays here until the poller claims it.
    Queue { depth: u32, reader: Option<Reader> },
    Srq {
        srq: ObjectId,
        /// The QP's number, once the QP has been created.
        number: Option<u32>,
    },
}

pub enum Cleanup {
    /// Destroy the draining QP at this index.
    DestroyQp(usize),
    /// Remove this member, which is the first of the destroyed ones.
    RemoveMember(u32),
}

/// A QP's entry in a CQ's member table. It is dropped after the QP is destroyed, which tells the CQ
/// to clean up.
pub struct Membership {
    pub cq: Arc<CqInner>,
    pub index: u32,
    /// If the QP cannot be destroyed, this leaks the buffers that it has in flight.
    ring: Option<Arc<Ring>>,
}

impl CqInner {
    pub(super) fn new(device: &Device, depth: u32, vector: u32) -> Result<Arc<Self>> {
        let (verbs, context) = (device.verbs(), device.context().as_ptr());
        let (entries, vector) = (depth as c_int, vector as c_int);
        // SAFETY: the context is live. The channel holds the device, and the CQ holds the channel.
        let raw = unsafe {
            let channel = check_ptr(
                "ibv_create_comp_channel",
                (verbs.ibv_create_comp_channel)(context),
            )?;
            let channel = Owned::new(channel, verbs.ibv_destroy_comp_channel, device.clone());
            let cq = (verbs.ibv_create_cq)(context, entries, null_mut(), channel.as_ptr(), vector);
            Owned::new(
                check_ptr("ibv_create_cq", cq)?,
                verbs.ibv_destroy_cq,
                channel,
            )
        };
        // SAFETY: the channel is live, and its descriptor open, for as long as `raw` is.
        let channel = unsafe { BorrowedFd::borrow_raw((*raw.parents().as_ptr()).fd) };
        set_nonblocking(channel)?;
        let inner = Arc::new(Self {
            wakeup: Wakeup::new(channel)?,
            id: ObjectId::new(),
            raw,
            has_cleanup: AtomicBool::new(false),
            members: Mutex::new(Members {
                depth,
                ..Members::default()
            }),
        });
        device.monitor().watch(inner.as_ptr(), &inner);
        Ok(inner)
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

    /// Adds a member for a queue of `depth` WQEs of the QP `qp`. Also returns the QP's end of the
    /// queue's ring.
    pub fn add_queue(self: &Arc<Self>, qp: ObjectId, depth: u32) -> Result<(Membership, Writer)> {
        let mut members = lock(&self.members);
        self.reserve(&mut members, depth)?;
        let (writer, reader) = Ring::of(qp, depth);
        let reader = Some(reader);
        let member = Membership {
            cq: Arc::clone(self),
            index: members.table.insert(Member::Queue { depth, reader }) as u32,
            ring: Some(Arc::clone(writer.ring())),
        };
        Ok((member, writer))
    }

    /// Adds a member for a QP that receives from `srq`.
    pub fn add_srq_member(self: &Arc<Self>, srq: &Arc<srq::SrqInner>) -> Result<Membership> {
        let mut members = lock(&self.members);
        match members
            .srqs
            .iter_mut()
            .find(|(known, _)| known.id == srq.id)
        {
            Some((_, users)) => *users += 1,
            None => {
                self.reserve(&mut members, srq.depth)?;
                members.srqs.push((Arc::clone(srq), 1));
            }
        }
        Ok(Membership {
            cq: Arc::clone(self),
            index: members.table.insert(Member::Srq {
                srq: srq.id,
                number: None,
            }) as u32,
            ring: None,
        })
    }

    fn reserve(&self, members: &mut Members, entries: u32) -> Result<()> {
        let needed = members.reserved + u64::from(entries);
        if needed > members.depth.into() {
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
            check_status("ibv_resize_cq", resized)?;
            members.depth = depth;
        }
        members.reserved = needed;
        Ok(())
    }

    /// Records the QP of a member that `add_srq_member` returned.
    pub fn set_srq_user(&self, member: u32, qp: &Arc<qp::QpInner>) -> Result<()> {
        let mut members = lock(&self.members);
        if members.is_closing {
            return Err(Error::invalid("the completion queue", "has been dropped"));
        }
        if let Member::Srq { number, .. } = &mut members.table[member as usize] {
            *number = Some(qp.number);
        }
        let user = SrqUser {
            member,
            id: qp.id,
            qp: Arc::downgrade(qp),
        };
        members.srq_users.insert(qp.number, user);
        Ok(())
    }

    /// Wakes the poller, if a dropped QP is waiting to be destroyed.
    pub fn wake_if_draining(&self) {
        if !lock(&self.members).draining.is_empty() {
            self.wakeup.signal();
        }
    }

    /// Makes the CQ's descriptor readable.
    pub fn wake(&self) {
        self.wakeup.signal();
    }

    /// Whether the send queue of `qp` completes here, and nothing else but its own receive queue.
    #[cfg(feature = "tokio")]
    pub fn serves_only(&self, qp: &qp::QpInner) -> bool {
        let [sends, receives] = qp.memberships().map(|member| member.cq.id == self.id);
        let members = lock(&self.members);
        sends && members.srqs.is_empty() && members.table.len() == 1 + usize::from(receives)
    }

    pub(super) fn wakeup(&self) -> &Wakeup {
        &self.wakeup
    }

    /// Tells the poller that there is cleanup to do. The caller holds the member table's lock.
    fn announce_cleanup(&self) {
        self.has_cleanup.store(true, Relaxed);
        self.wakeup.signal();
    }

    #[inline]
    pub(super) fn has_cleanup(&self) -> bool {
        self.has_cleanup.load(Relaxed)
    }

    pub(super) fn next_cleanup(&self) -> Option<Cleanup> {
        let members = lock(&self.members);
        if let Some(member) = members.destroyed.front() {
            return Some(Cleanup::RemoveMember(*member));
        }
        self.has_cleanup
            .store(!members.draining.is_empty(), Relaxed);
        let due = members.draining.iter().position(|(qp, since)| {
            since.is_none_or(|since| qp.last_wqe_reached() || since.elapsed() > LAST_WQE_TIMEOUT)
        });
        due.map(Cleanup::DestroyQp)
    }

    pub(super) fn destroy_qp(&self, index: usize) {
        // Dropping the QP drops its memberships, which take the lock.
        let qp = lock(&self.members).draining.remove(index);
        drop(qp);
    }

    pub(super) fn remove_destroyed(&self) {
        let mut members = lock(&self.members);
        if let Some(member) = members.destroyed.pop_front() {
            members.remove(member);
        }
    }

    pub(super) fn take_reader(&self, member: u32) -> Option<Reader> {
        match lock(&self.members).table.get_mut(member as usize)? {
            Member::Queue { reader, .. } => reader.take(),
            Member::Srq { .. } => None,
        }
    }

    pub(super) fn complete_srq_receive(&self, wc: &ibv_wc) -> Option<Completion> {
        let WrId::Srq { srq, slot } = WrId::from_c(wc.wr_id) else {
            return None;
        };
        let members = lock(&self.members);
        let mut known = members.srqs.iter().map(|(known, _)| known);
        let srq = Arc::clone(known.find(|known| u64::from(known.id) == srq)?);
        let user = members.srq_users.get(&wc.qp_num);
        let queue_pair = user.map_or(ObjectId::NONE, |qp| qp.id);
        drop(members);
        // SAFETY: the CQE's `wr_id` names this SRQ and this slot.
        unsafe { srq.complete(slot, queue_pair, wc) }
    }

    /// Moves the QPs that receive from an SRQ to ERR, and waits until they take no more receives.
    pub(super) fn stop_srq_users(&self) {
        let mut members = lock(&self.members);
        members.is_closing = true;
        let srq_users = members.srq_users.values();
        let mut qps: Vec<_> = srq_users.filter_map(|user| user.qp.upgrade()).collect();
        drop(members);
        qps.retain(|qp| qp.fail().is_ok());
        let deadline = Deadline::after(LAST_WQE_TIMEOUT);
        for qp in qps {
            let _ = qp.wait_for_last_wqe(deadline);
        }
    }

    /// An upper bound on the CQEs to poll in order to see every SRQ receive that is in the CQ now.
    pub(super) fn most_srq_cqes(&self) -> u64 {
        let members = lock(&self.members);
        if members.srqs.is_empty() {
            0
        } else {
            members.reserved
        }
    }

    pub(super) fn close(&self) {
        let mut members = lock(&self.members);
        members.is_closed = true;
        while let Some(member) = members.destroyed.pop_front() {
            members.remove(member);
        }
        let draining = std::mem::take(&mut members.draining);
        drop(members);
        drop(draining);
    }
}

impl Members {
    fn remove(&mut self, member: u32) {
        let entries = match self.table.remove(member as usize) {
            Member::Queue { depth, .. } => depth,
            Member::Srq { srq, number } => {
                // A later QP may have the number by now.
                if let Some(number) = number
                    && self
                        .srq_users
                        .get(&number)
                        .is_some_and(|qp| qp.member == member)
                {
                    self.srq_users.remove(&number);
                }
                let at = self.srqs.iter().position(|(known, _)| known.id == srq);
                let at = at.expect("a member keeps its SRQ listed");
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

impl Membership {
    /// Keeps the QP, which is in ERR, from being destroyed while the CQ may hold CQEs of this
    /// member.
    pub fn keep_until_drained(&self, qp: &Arc<qp::QpInner>) {
        let mut members = lock(&self.cq.members);
        if !members.is_closed && !self.ring.as_deref().is_some_and(Ring::is_empty) {
            let since = self.ring.is_none().then(Instant::now);
            members.draining.push_back((Arc::clone(qp), since));
            self.cq.announce_cleanup();
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut members = lock(&self.cq.members);
        if members.is_closed {
            members.remove(self.index);
        } else {
            members.destroyed.push_back(self.index);
            self.cq.announce_cleanup();
        }
    }
}

impl EventTarget for CqInner {
    fn subject(&self) -> Subject {
        Subject::CompletionQueue(self.id)
    }
}

impl AsFd for CqInner {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}

impl AsRawFd for CqInner {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
