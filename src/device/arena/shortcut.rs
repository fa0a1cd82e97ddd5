//! A peer's QP with its queues, looked up once, for the short messages that follow.
//!
//! The [responder](crate::device::queues::responder) decides what is right. A shortcut is made after it has
//! accepted a request, and repeats the same steps for as long as nothing has changed. At anything
//! unusual it gives up, before it has had an effect, and the request goes to the responder.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::completions::{Completions, Entry, Ring};
use super::qp_context::QpContext;
use super::receives::{Receives, Shape, Stage};
use super::{Header, ProcessView};
use crate::device::link::shm::{Peer, Reach};
use crate::device::memory::access::Scope;
use crate::device::memory::mr_cache::{MrCache, RemoteMrCache};
use crate::model::{
    Access, Completion, CompletionFlags, CompletionOpcode, Operation, Psn, QpAttributes, QpState,
    QpType, Qpn, Remote, Sge,
};
use crate::os::arena::{Line, Mapped};
use crate::os::holder::{Held, Identity};
use crate::os::span::Span;

pub struct Shortcut {
    target: Target,
    inbox: Inbox,
    /// If the QP takes writes.
    memory: Option<(Scope, RemoteMrCache)>,
}

struct Target {
    peer: Arc<Peer>,
    reach: Arc<Reach>,
    header: Mapped<Header>,
    slot: Mapped<QpContext>,
    line: Line,
    /// Of the slot, as it was found.
    standing: (u32, u8),
}

/// Each ring has its line beside it, by which a resize is noticed.
struct Inbox {
    scope: Scope,
    member: u32,
    pass: MrCache,
    receives: Mapped<Receives>,
    posted: (Line, Shape, Mapped<[AtomicU64]>),
    cq: Mapped<Completions>,
    entries: (Line, Mapped<[Entry]>),
}

/// What a short request has beside its bytes.
#[derive(Clone, Copy)]
pub struct Label {
    pub psn: Psn,
    pub packets: u32,
    pub service_level: u8,
    pub immediate: Option<u32>,
    pub is_solicited: bool,
}

impl Shortcut {
    /// To the QP that `attributes` name, if it is connected to `from` and takes its requests.
    pub fn open(
        peer: &Arc<Peer>,
        me: &Identity,
        (from, qp_type): (Qpn, QpType),
        attributes: &QpAttributes,
    ) -> Option<Self> {
        let (reach, qpn) = (peer.reach()?, attributes.dest_qpn);
        let (arena, host) = (&reach.arena, reach.host(peer, me));
        let line = host.qp_line(qpn);
        let slot = Mapped::<QpContext>::find(arena, |arena| arena.get(line))?;
        // Read first: what changes after this has a later generation.
        let standing = slot.standing();
        let is_ready =
            slot.state().responds() && (slot.state() != QpState::Rtr || slot.is_established());
        if !is_ready
            || !slot.is_reached_as(qp_type)
            || slot.traps() != 0
            || slot.dest_qpn() != from
            || slot.mtu() != attributes.path_mtu
        {
            return None;
        }
        let setup = &slot.setup;
        let receives =
            Mapped::<Receives>::find(arena, |arena| arena.get(setup.receives.load(Relaxed)))?;
        let cq = Mapped::<Completions>::find(arena, |arena| arena.get(setup.cq.load(Relaxed)))?;
        // A resize holds these locks.
        let (posted, entries) = {
            let _lane = slot.work.lock.replace(0, me.holder().0).ok()?;
            // The queues of a QP that has been destroyed since may be anything else by now.
            (slot.standing() == standing).then_some(())?;
            let _taking = receives.taker.lock.replace(0, line).ok()?;
            let _publishing = cq.producer.lock.replace(0, line).ok()?;
            (receives.layout().ok()?, cq.layout())
        };
        let inbox = Inbox {
            scope: Scope {
                pd: setup.receive_pd.load(Relaxed),
                qpn,
            },
            member: setup.member.load(Relaxed),
            pass: MrCache::new(arena),
            posted: (
                posted.0,
                posted.1,
                Mapped::find(arena, |arena| arena.slice(posted.0, posted.1.words()))?,
            ),
            entries: (
                entries.0,
                Mapped::find(arena, |arena| arena.slice(entries.0, entries.1))?,
            ),
            receives,
            cq,
        };
        let scope = Scope {
            pd: setup.pd.load(Relaxed),
            qpn,
        };
        let memory = slot
            .access()
            .contains(Access::REMOTE_WRITE)
            .then(|| (scope, RemoteMrCache::new(host, arena)));
        let target = Target {
            peer: Arc::clone(peer),
            reach: Arc::clone(reach),
            header: Mapped::new(arena, |arena| arena.header()),
            slot,
            line,
            standing,
        };
        Some(Self {
            target,
            inbox,
            memory,
        })
    }

    pub fn is_current(&self) -> bool {
        self.target.is_current() && self.inbox.is_current()
    }

    /// Starts to take the line that a request will write. The receiver is probably polling it, and the
    /// wait for it can pass while the request is checked.
    #[inline(always)]
    pub fn prepare(&self, operation: Operation) {
        match (operation, &self.memory) {
            (Operation::Send(_), _) => self
                .inbox
                .cq
                .prefetch_next(Ring::new(&self.inbox.entries.1)),
            (Operation::Write { to, .. }, Some((_, pass))) => pass.prepare(to),
            _ => {}
        }
    }

    #[inline(always)]
    pub fn send(&mut self, me: &Identity, label: Label, bytes: Span<'_, false>) -> Option<()> {
        match bytes.len() {
            8..=16 => self.send_words(me, label, bytes),
            _ => self.send_any(me, label, bytes),
        }
    }

    /// Compiled for the messages that need no call to copy them, and that fit in their completion.
    #[inline(never)]
    fn send_words(&mut self, me: &Identity, label: Label, bytes: Span<'_, false>) -> Option<()> {
        (8..=16).contains(&bytes.len()).then_some(())?;
        self.deliver(me, label, bytes)
    }

    #[inline(never)]
    fn send_any(&mut self, me: &Identity, label: Label, bytes: Span<'_, false>) -> Option<()> {
        self.deliver(me, label, bytes)
    }

    #[inline(always)]
    fn deliver(&mut self, me: &Identity, label: Label, bytes: Span<'_, false>) -> Option<()> {
        let (Self { target, inbox, .. }, len) = (self, bytes.len() as u32);
        let _lane = target.enter(me, label.psn)?;
        let (host, record) = (|| target.host(me), &target.slot.work.record);
        let (receives, cq) = (&*inbox.receives, &*inbox.cq);
        let taking = match receives.is_shared() {
            true => Some(receives.taker.lock.replace(0, target.line).ok()?),
            false => None,
        };
        let publishing = cq.producer.lock.replace(0, target.line).ok()?;
        if record.stage() != Stage::Idle || !inbox.is_current() {
            return None;
        }
        let posted = inbox.posted.1.over(&inbox.posted.2);
        let receive = receives.peek(posted)?;
        let piece = Sge {
            length: len,
            ..receive.buffer
        };
        if len > receive.buffer.length {
            return None;
        }
        inbox
            .pass
            .admit(host, || inbox.scope.local(piece, Access::LOCAL_WRITE))?;
        let place = cq.place(Ring::new(&inbox.entries.1))?;
        let parcel = cq.pack_one(host, place, piece, bytes)?;

        receives.take_peeked(host, posted, &receive, record);
        drop(taking);
        let completion = Completion {
            id: receive.id,
            opcode: CompletionOpcode::Receive,
            flags: label
                .immediate
                .map_or(CompletionFlags::empty(), |_| CompletionFlags::IMMEDIATE),
            immediate: label.immediate.unwrap_or(0),
            len,
            service_level: label.service_level & 0xf,
            ..Completion::default()
        };
        cq.publish(host, place, record, inbox.member, &completion, parcel);
        drop(publishing);
        target.count(label, len);
        cq.notify(host, label.is_solicited);
        Some(())
    }

    #[inline(always)]
    pub fn write(
        &mut self,
        me: &Identity,
        label: Label,
        to: Remote,
        bytes: Span<'_, false>,
    ) -> Option<()> {
        let (target, (scope, pass)) = (&self.target, self.memory.as_mut()?);
        let _lane = target.enter(me, label.psn)?;
        pass.write(|| target.host(me), *scope, to, bytes)?;
        target.count(label, bytes.len() as u32);
        Some(())
    }
}

impl Target {
    #[inline(always)]
    fn host<'a>(&'a self, me: &'a Identity) -> ProcessView<'a> {
        self.reach.host(&self.peer, me)
    }

    #[inline(always)]
    fn is_current(&self) -> bool {
        self.slot.standing() == self.standing
            && !self.header.pulse.has_stopped()
            && !self.peer.has_left()
    }

    #[inline(always)]
    fn enter(&self, me: &Identity, psn: Psn) -> Option<Held<'_>> {
        let held = self.slot.work.lock.replace(0, me.holder().0).ok()?;
        (self.is_current() && self.slot.psn() == psn).then_some(held)
    }

    #[inline(always)]
    fn count(&self, label: Label, len: u32) {
        self.slot.set_psn(label.psn.after(label.packets));
        self.slot.work.received.add(len, label.packets);
    }
}

impl Inbox {
    #[inline(always)]
    fn is_current(&self) -> bool {
        self.receives.ring_line() == self.posted.0 && self.cq.layout().0 == self.entries.0
    }
}
