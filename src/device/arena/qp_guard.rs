//! Holding a slot's lock: taking a receive, completing it, and finishing what a dead holder began.
//!
//! A slot's lock names a process. The locks of SRQs and CQs are only taken under it, and name the
//! slot. So whoever finds any of them abandoned takes over that one slot, and its record says what
//! remains to be done.

use std::sync::atomic::Ordering::Relaxed;

use super::ProcessView;
use super::completions::{Completions, Place};
use super::qp_context::QpContext;
use super::receives::{Receives, Record, Stage};
use crate::model::{Completion, Refusal, Sge, Status};
use crate::os::arena::Line;
use crate::os::holder::{Held, Holder, Lock};
use crate::os::span::Source;

/// The name under which an arena's owner takes the lock of an SRQ or a CQ, to resize it.
pub const OWNER: Line = Line::MAX;

/// A slot whose lock this thread holds.
pub struct QpGuard<'a> {
    pub host: ProcessView<'a>,
    pub slot: &'a QpContext,
    line: Line,
    _held: Held<'a>,
}

impl<'a> QpGuard<'a> {
    #[inline(always)]
    pub fn enter(host: ProcessView<'a>, line: Line) -> Result<Self, Refusal> {
        let slot: &QpContext = host.get(line)?;
        let (held, was_abandoned) = slot.work.lock.take_as(host.me).map_err(|_| Refusal::Busy)?;
        let lane = Self {
            host,
            slot,
            line,
            _held: held,
        };
        if was_abandoned {
            lane.roll_forward()?;
        }
        Ok(lane)
    }

    /// Each step here can be repeated, since this thread may die too.
    #[cold]
    fn roll_forward(&self) -> Result<(), Refusal> {
        // The dead holder of a free slot, or of one without queues, had changed nothing.
        if self.slot.qp_type().is_none() || self.slot.setup.receives.load(Relaxed) == 0 {
            return Ok(());
        }
        let (receives, cq, record) = (self.receives()?, self.cq()?, self.record());
        let taking = receives.taker.lock.replace(self.line, self.line);
        if taking.is_ok() || !receives.is_shared() {
            receives.roll_forward(self.host, record)?;
        }
        let publishing = cq.producer.lock.replace(self.line, self.line);
        if publishing.is_ok() && record.stage() == Stage::Publishing {
            let is_visible = cq.roll_forward(self.host, record.position.load(Relaxed))?;
            record.set_stage(if is_visible { Stage::Idle } else { Stage::Held });
        }
        drop((taking, publishing));
        if cq.has_any(self.host) {
            cq.notify(|| self.host, true);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn receives(&self) -> Result<&'a Receives, Refusal> {
        self.host.get(self.slot.setup.receives.load(Relaxed))
    }

    #[inline(always)]
    fn cq(&self) -> Result<&'a Completions, Refusal> {
        self.host.get(self.slot.setup.cq.load(Relaxed))
    }

    #[inline]
    fn record(&self) -> &'a Record {
        &self.slot.work.record
    }

    /// The receive that an unfinished message has taken.
    #[inline]
    pub fn held(&self) -> Option<&'a Record> {
        Some(self.record()).filter(|record| record.stage() != Stage::Idle)
    }

    /// The receive that the next message goes to, if one is posted.
    #[inline(always)]
    pub fn hold(&self) -> Result<Option<&'a Record>, Refusal> {
        if let Some(record) = self.held() {
            return Ok(Some(record));
        }
        let receives = self.receives()?;
        let _taking = match receives.is_shared() {
            true => Some(take_inner(self.host, &receives.taker.lock, self.line)?),
            false => None,
        };
        Ok(receives
            .take(self.host, self.record())?
            .then(|| self.record()))
    }

    /// Forgets the held receive. The owner has completed or discarded it.
    pub fn drop_held(&self) {
        self.record().set_stage(Stage::Idle);
    }

    /// Makes room for the completion of the held receive.
    #[inline(always)]
    pub fn reserve(&self) -> Result<Reservation<'_>, Refusal> {
        let cq = self.cq()?;
        let held = take_inner(self.host, &cq.producer.lock, self.line)?;
        Ok(Reservation {
            lane: self,
            cq,
            place: cq.reserve(self.host)?,
            parcel: 0,
            held,
        })
    }
}

/// Takes the lock of an SRQ or a CQ as `name`.
#[inline(always)]
pub fn take_inner<'a>(
    host: ProcessView<'_>,
    lock: &'a Lock,
    name: Line,
) -> Result<Held<'a>, Refusal> {
    lock.take(name).or_else(|other| {
        recover(host, other);
        lock.replace(0, name).map_err(|_| Refusal::Busy)
    })
}

/// The process that holds the lock of the slot at `line`.
pub fn holder(host: ProcessView<'_>, line: Line) -> Option<Holder> {
    host.arena
        .get::<QpContext>(line)?
        .work
        .lock
        .holder()
        .map(Holder)
}

/// Frees all that the slot at `line` holds, if its holder has died.
#[cold]
pub fn recover(host: ProcessView<'_>, line: Line) {
    if holder(host, line).is_some_and(|holder| host.me.is_dead(holder)) {
        drop(QpGuard::enter(host, line));
    }
}

/// The next entry of a CQ, not yet visible.
pub struct Reservation<'a> {
    lane: &'a QpGuard<'a>,
    cq: &'a Completions,
    place: Place<'a>,
    parcel: u8,
    held: Held<'a>,
}

impl Reservation<'_> {
    /// Lets `bytes` ride with the completion, to be scattered over `pieces`, if there is room.
    #[inline(always)]
    pub fn pack(
        &mut self,
        pieces: impl Iterator<Item = Sge> + Clone,
        bytes: Source<'_>,
    ) -> Result<bool, Refusal> {
        let parcel = self.cq.pack(self.lane.host, self.place, pieces, bytes)?;
        self.parcel = parcel.unwrap_or(0);
        Ok(parcel.is_some())
    }

    /// Completes the held receive.
    #[inline(always)]
    pub fn publish(self, completion: &Completion, is_solicited: bool) {
        let Self {
            lane,
            cq,
            place,
            parcel,
            held,
        } = self;
        let member = lane.slot.setup.member.load(Relaxed);
        cq.publish(
            || lane.host,
            place,
            lane.record(),
            member,
            completion,
            parcel,
        );
        drop(held);
        cq.notify(
            || lane.host,
            is_solicited || completion.status != Status::Success,
        );
    }
}
