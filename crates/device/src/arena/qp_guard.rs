//! Holding a QP's lock: taking a receive WQE, completing it, and taking over from a holder that has
//! died or is stopped.
//!
//! This is the only lock of a request. SRQs and CQs have none, so a stopped holder delays no other QP.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::ProcessView;
use super::completions::Completions;
use super::dma::{Dma, DmaUse, Tenure};
use super::primitives::spin_briefly;
use super::qp_context::{ContextId, QpContext};
use super::qp_lock::{QpLock, User};
use super::receives::{Receives, Wqe};
use super::srq::Place;
use softverbs_model::{Completion, CompletionError, DeliveryError, Key, Psn, QpType, Status};
use softverbs_os::identity::ProcessTag;
use softverbs_os::rseq::{Permit, RseqThread};
use softverbs_os::thread_state::ThreadId;

/// What a thread wants a QP's lock for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Request,
    /// The owner flushes or resets the QP, so a stopped requester's connection need not go on.
    Teardown,
}

/// A QP context whose lock this thread holds.
pub struct QpGuard<'a> {
    /// With this thread's DMA slot and permit.
    pub host: ProcessView<'a>,
    pub slot: &'a QpContext,
    id: ContextId,
    /// As this thread has last stored it.
    lock: Cell<QpLock>,
    /// With the changes that the next [`QpGuard::commit`] stores.
    next: Cell<QpLock>,
    _dma: Option<Dma<'a>>,
}

impl<'a> QpGuard<'a> {
    #[inline(always)]
    pub fn enter(
        host: ProcessView<'a>,
        id: ContextId,
        purpose: Purpose,
    ) -> Result<Self, DeliveryError> {
        let slot = host.context(id).ok_or(CompletionError::Damaged)?;
        let tenure = match purpose {
            Purpose::Request => Tenure::Revocable,
            Purpose::Teardown => Tenure::Fixed,
        };
        let dma = host.claim_dma(id, tenure)?;
        let host = ProcessView {
            ticket: Some(dma.ticket),
            permit: Some(dma.permit()),
            ..host
        };
        let user = User::Dma(dma.ticket);
        let lock = match slot.try_lock(user) {
            Some(lock) => lock,
            None => Takeover {
                host,
                slot,
                id,
                purpose,
            }
            .lock(user)
            .ok_or(DeliveryError::Busy)?,
        };
        let guard = Self {
            host,
            slot,
            id,
            lock: lock.into(),
            next: lock.into(),
            _dma: Some(dma),
        };
        host.is_permitted()
            .then_some(guard)
            .ok_or(DeliveryError::Busy)
    }

    /// For the fast path, which waits for nobody: runs `write` under the lock, with `key` pinned. It is
    /// given the expected PSN and its permit, and gives the next PSN. The QP must be connected.
    #[inline(always)]
    pub fn write_under_lock(
        host: &ProcessView<'a>,
        (id, slot): (ContextId, &QpContext),
        key: Key,
        sequences: RseqThread,
        write: impl FnOnce(Psn, Permit<'_>) -> Option<Psn>,
    ) -> Option<()> {
        let dma = host.try_claim_dma(id)?;
        dma.pin_before_locking(key);
        let lock = slot.try_lock(User::Dma(dma.ticket))?;
        let written = match host.header().pins.dma.is_paused.load(SeqCst) {
            0 => write(lock.psn(), dma.permit()),
            _ => None,
        };
        let next = lock
            .with_psn(written.unwrap_or(lock.psn()))
            .with_user(User::Nobody);
        if written.is_none() || !sequences.store(dma.permit(), &slot.work.lock, next.0) {
            // Only a teardown takes the lock away, and the bytes have landed before that.
            Self::commit_changed(slot, lock, next, false);
        }
        written.map(drop)
    }

    /// For a thread of the owner's that lands staged requests. It has no DMA slot: the caller keeps
    /// the owner's other landers and its teardown away.
    #[inline(always)]
    pub fn enter_to_land(
        host: ProcessView<'a>,
        id: ContextId,
        slot: &'a QpContext,
        me: ThreadId,
    ) -> Option<Self> {
        slot.work.lander.enter(me);
        let lock = slot.try_lock(User::Lander)?;
        Some(Self {
            host,
            slot,
            id,
            lock: lock.into(),
            next: lock.into(),
            _dma: None,
        })
    }

    /// A lander's right to store, until its next commit.
    #[inline(always)]
    pub fn lander_permit(&self) -> Permit<'a> {
        Permit {
            word: &self.slot.work.lock,
            expected: self.lock.get().with_user(User::Lander).0,
        }
    }

    #[inline(always)]
    pub fn psn(&self) -> Psn {
        self.next.get().psn()
    }

    #[inline(always)]
    pub fn set_psn(&self, psn: Psn) {
        self.next.update(|next| next.with_psn(psn));
    }

    /// Stores the changes, and lets the lock go unless `keeps`. Fails if the lock has been taken away.
    #[inline(always)]
    pub fn commit(&self, keeps: bool) -> Result<(), DeliveryError> {
        let (lock, next) = (self.lock.get(), self.next.get());
        let next = if keeps {
            next
        } else {
            next.with_user(User::Nobody)
        };
        let stored = match self
            .slot
            .work
            .lock
            .compare_exchange(lock.0, next.0, SeqCst, Relaxed)
        {
            Ok(_) => Some(next),
            Err(_) => Self::commit_changed(self.slot, lock, self.next.get(), keeps),
        };
        let now = stored.unwrap_or(next.with_user(User::Nobody));
        self.lock.set(now);
        self.next.set(now);
        stored.map(drop).ok_or(DeliveryError::Busy)
    }

    /// The same for a lander, without an atomic operation. The QP is connected, so its owner sets no PSN.
    /// Nobody else changes the lock before the permit has been revoked.
    #[inline(always)]
    pub fn commit_in(&self, sequences: RseqThread, keeps: bool) -> Result<(), DeliveryError> {
        let (permit, next) = (self.lander_permit(), self.next.get());
        let next = if keeps {
            next
        } else {
            next.with_user(User::Nobody)
        };
        if self.lock.get().user() == User::Nobody
            || !sequences.store(permit, &self.slot.work.lock, next.0)
        {
            return self.commit(keeps);
        }
        self.lock.set(next);
        self.next.set(next);
        Ok(())
    }

    /// The owner may have set the PSN meanwhile, and a requester may have revoked a lander.
    #[cold]
    fn commit_changed(slot: &QpContext, lock: QpLock, next: QpLock, keeps: bool) -> Option<QpLock> {
        let change = |found: QpLock| {
            let is_ours = found.user() == lock.user() && lock.user() != User::Nobody
                || (lock.user(), found.user()) == (User::Lander, User::RevokedLander);
            let psn = if next.psn() == lock.psn() {
                found.psn()
            } else {
                next.psn()
            };
            let user = if keeps { found.user() } else { User::Nobody };
            is_ours.then(|| next.with_psn(psn).with_user(user))
        };
        let word = &slot.work.lock;
        let before = word.fetch_update(SeqCst, SeqCst, |found| Some(change(QpLock(found))?.0));
        change(QpLock(before.ok()?))
    }

    #[inline(always)]
    fn receives(&self) -> Result<&'a Receives, DeliveryError> {
        self.host.get(self.slot.setup.receives.load(Relaxed))
    }

    /// The WQE that the next message fills, if that needs nothing to be taken from an SRQ.
    #[inline(always)]
    pub fn held(&self) -> Option<Wqe<'a>> {
        let (receives, receive) = (self.receives().ok()?, self.next.get().receive());
        match receives.is_shared() {
            true => receives
                .as_srq(&self.host)
                .ok()?
                .held(Place(receive), self.id),
            false => receives.own_ring(&self.host).ok()?.posted(receive),
        }
    }

    /// The WQE that the next message fills, if one is posted.
    #[inline(always)]
    pub fn hold(&self) -> Result<Option<Wqe<'a>>, DeliveryError> {
        let receives = self.receives()?;
        match receives.is_shared() {
            true => self.hold_from_srq(receives),
            false => Ok(receives
                .own_ring(&self.host)?
                .posted(self.next.get().receive())),
        }
    }

    #[inline(never)]
    fn hold_from_srq(&self, receives: &'a Receives) -> Result<Option<Wqe<'a>>, DeliveryError> {
        let srq = receives.as_srq(&self.host)?;
        if let Some(wqe) = srq.held(Place(self.next.get().receive()), self.id) {
            return Ok(Some(wqe));
        }
        let taken = srq.take(self.id, |place| {
            self.set_receive(place.0);
            self.commit(true)
        });
        if !matches!(taken, Ok(Some(_))) {
            self.set_receive(0);
        }
        taken
    }

    /// Points at a position of the QP's own queue, or with 0 at no WQE of its SRQ.
    #[inline(always)]
    pub fn set_receive(&self, receive: u32) {
        self.next.update(|next| next.with_receive(receive));
    }

    /// Moves past the held WQE, which has been completed.
    #[inline(always)]
    pub fn consume(&self) {
        self.consume_whole();
        self.slot.work.filled.store(0, Relaxed);
        self.slot.work.verdict.store(0, Relaxed);
    }

    /// Whether no part of a message has come without the rest.
    #[inline(always)]
    pub fn is_between_messages(&self) -> bool {
        let work = &self.slot.work;
        work.filled.load(Relaxed) == 0 && work.verdict.load(Relaxed) == 0
    }

    /// Consumes a WQE that was filled in one step. It stores nothing in the arena, so a lander that has
    /// lost the lock may call it.
    #[inline(always)]
    pub fn consume_whole(&self) {
        let is_shared = self.receives().is_ok_and(Receives::is_shared);
        self.next.update(|next| consumed(next, is_shared));
    }

    /// Completes the held WQE in the CQ's shared ring.
    #[inline]
    pub fn complete(
        &self,
        completion: &Completion,
        is_solicited: bool,
    ) -> Result<(), DeliveryError> {
        let cq: &Completions = self.host.get(self.slot.setup.cq.load(Relaxed))?;
        cq.publish(&self.host, self.slot.setup.member.load(Relaxed), completion)?;
        self.consume();
        cq.notify(
            &self.host,
            is_solicited || completion.status != Status::Success,
        );
        Ok(())
    }
}

impl Drop for QpGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Whoever has taken the lock away has also accounted for the WQE.
        if self.lock.get().user() != User::Nobody {
            let _ = self.commit(false);
        }
    }
}

#[inline(always)]
fn consumed(lock: QpLock, is_shared: bool) -> QpLock {
    lock.with_receive(if is_shared {
        0
    } else {
        QpLock::after(lock.receive())
    })
}

/// An attempt to get a lock that another thread holds.
struct Takeover<'a> {
    host: ProcessView<'a>,
    slot: &'a QpContext,
    id: ContextId,
    purpose: Purpose,
}

impl Takeover<'_> {
    #[cold]
    fn lock(&self, me: User) -> Option<QpLock> {
        // A running holder is gone in less time than it takes to schedule another attempt.
        if let Some(lock) = spin_briefly(Duration::ZERO, || self.slot.try_lock(me)) {
            return Some(lock);
        }
        let (found, holder) = match self.slot.lock() {
            found if found.user() == User::Nobody => return self.slot.try_lock(me),
            found => match found.ticket().map(|ticket| self.host.dma_use(ticket)) {
                None => (self.revoke_lander(found)?, None),
                Some(Some(holder)) if !self.may_replace(&holder) => return None,
                // A lock that names no use has just been released, or is damaged.
                Some(holder) => (found, holder),
            },
        };
        let repaired = self.repair(found, holder.as_ref()).with_user(me);
        let word = &self.slot.work.lock;
        word.compare_exchange(found.0, repaired.0, SeqCst, Relaxed)
            .ok()?;
        holder.inspect(|holder| _ = holder.reap(&self.host));
        Some(repaired)
    }

    /// A connection's requester keeps its lock while it is stopped, since only it can use the QP.
    fn may_replace(&self, holder: &DmaUse<'_>) -> bool {
        let has_many_senders = self.id.is_xrc_srq() || self.slot.qp_type() == Some(QpType::Ud);
        match self.purpose == Purpose::Teardown || has_many_senders {
            true => holder.ends(&self.host),
            false => holder.has_died(&self.host),
        }
    }

    /// Gives the lock as it is once a stopped lander can store no more.
    fn revoke_lander(&self, found: QpLock) -> Option<QpLock> {
        let (work, revoked) = (&self.slot.work, found.with_user(User::RevokedLander));
        let is_stopped = || work.lander.is_stopped(revoked.0);
        (!self.host.memory.is_own() && is_stopped()).then_some(())?;
        work.lock
            .compare_exchange(found.0, revoked.0, SeqCst, Relaxed)
            .ok()?;
        // It may have run in between.
        is_stopped().then_some(revoked)
    }

    /// Finishes or prevents what the holder may have begun, and gives the lock as it should then be.
    /// Each step can be repeated, since this thread may die too.
    fn repair(&self, found: QpLock, holder: Option<&DmaUse<'_>>) -> QpLock {
        let (host, setup) = (&self.host, &self.slot.setup);
        let queues = self.slot.qp_type().and_then(|_| {
            let receives: &Receives = host.get(setup.receives.load(Relaxed)).ok()?;
            Some((
                receives,
                host.get::<Completions>(setup.cq.load(Relaxed)).ok()?,
            ))
        });
        let Some((receives, cq)) = queues else {
            return found;
        };
        cq.settle(host);
        if holder.is_some_and(|holder| holder.slot.cqe.is_published(holder.ticket())) {
            cq.notify(host, true);
            return consumed(found, receives.is_shared());
        }
        if let Some(Ok(srq)) = receives.is_shared().then(|| receives.as_srq(host)) {
            srq.finish_taking(Place(found.receive()), self.id);
        }
        found
    }
}

/// The peer that holds a QP's lock, or `owner` for one of its landers.
pub fn holder(host: &ProcessView<'_>, slot: &QpContext, owner: ProcessTag) -> Option<ProcessTag> {
    match slot.lock().user() {
        User::Nobody => None,
        User::Lander | User::RevokedLander => Some(owner),
        User::Dma(ticket) => Some(host.dma_use(ticket)?.holder),
    }
}
