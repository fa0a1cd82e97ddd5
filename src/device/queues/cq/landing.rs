//! Landing the requests that peers have staged for the QPs that receive on a CQ.
//!
//! A lander decides nothing. It carries out what the responder would accept, and leaves all else to
//! the requester, which takes the request back and gets the responder's verdict.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Cq, Kept, Membership, State};
use crate::device::arena::completions::Arm;
use crate::device::arena::qp_context::{ContextId, QpContext};
use crate::device::arena::qp_guard::QpGuard;
use crate::device::link::shm::staging::{AHEAD, Request, Ring, Rings};
use crate::device::memory::access::Scope;
use crate::device::memory::mr_cache::LocalMrCache;
use crate::device::queues::responder::Envelope;
use crate::model::{Access, Completion, CompletionOpcode, KeyUse, Mtu, QpType, Qpn, Sge};
use crate::os::heap::Extent;
use crate::os::rseq::{Permit, Sequences};
use crate::os::span::Span;
use crate::os::stopped::ThreadId;

/// A CQ that was polled within this time is taken to be polled still.
const LATELY: Duration = Duration::from_millis(5);

/// The bytes that one poll lands for one QP, counting each request as a few more.
const BATCH: u32 = 64 << 10;
const PER_REQUEST: u32 = 512;

/// A QP whose peer stages its requests.
pub(in crate::device) struct Inbound {
    pub rings: Arc<Rings>,
    pub context: Arc<Extent>,
    pub qp_type: QpType,
    pub mtu: Mtu,
    /// Whose keys a write has, and whose a receive.
    pub scope: Scope,
    pub receive_scope: Scope,
    /// How the CQ knows its receive queue, and its send queue if that completes here too.
    pub member: u32,
    pub send_member: Option<u32>,
}

/// Why a request has not landed.
enum Obstacle {
    /// The program may post a receive, or make room in the CQ, before the requester loses patience.
    NotYet,
    /// It is for the requester to carry out.
    Unusual,
}

impl Inbound {
    #[inline(always)]
    fn ring(&self) -> &Ring {
        self.rings.inbound.get().expect("it has been mapped")
    }
}

impl Cq {
    /// Lands requests until `wanted` receives have completed. Gives how many it has landed.
    #[inline(always)]
    pub(super) fn land(
        &self,
        state: &mut State,
        inbound: &Inbound,
        me: ThreadId,
        mut wanted: u32,
        is_stream: bool,
    ) -> u32 {
        let (ring, id) = (inbound.ring(), ContextId::of_qp(inbound.scope.qpn));
        let Some(sequences) = Sequences::of_this_thread() else {
            ring.set_polled(false);
            return 0;
        };
        let Some(guard) = QpGuard::enter_to_land(self.host(), id, inbound.context.get(), me) else {
            return 0;
        };
        // What the requester has carried out itself comes first.
        if self.shared().arrivals(state.head) != 0 {
            self.absorb(state);
        }
        let first = ring.resume(inbound.rings.landed());
        let (mut next, mut budget, mut is_solicited) = (first, BATCH, false);
        let before = state.queue.len();
        while let Some((request, bytes)) = ring.read(next) {
            if is_stream {
                ring.prefetch(next.wrapping_add(AHEAD));
            }
            inbound.rings.hear(request.ack);
            // An adapter acknowledges a request before the peer's program can answer it.
            if let Some(member) = inbound.send_member {
                self.collect(state, member, request.ack);
            }
            let completion = match self.land_one(state, inbound, &guard, sequences, &request, bytes)
            {
                Ok(completion) => completion,
                Err(Obstacle::NotYet) => break,
                Err(Obstacle::Unusual) => {
                    ring.set_polled(false);
                    break;
                }
            };
            wanted -= u32::from(completion.is_some());
            budget = budget.saturating_sub(bytes.len() as u32 + PER_REQUEST);
            let goes_on = wanted > 0 && budget > 0 && ring.has(next.wrapping_add(1));
            // If the lock is gone, this thread was stopped, and the requester has done it again.
            if guard.commit_in(sequences, goes_on).is_err() {
                break;
            }
            let len = bytes.len() as u32;
            guard.slot.work.received.add(len, inbound.mtu.packets(len));
            next = next.wrapping_add(1);
            if let Some(completion) = completion {
                self.keep(
                    state,
                    Kept {
                        completion,
                        member: inbound.member,
                        slots: 1,
                    },
                );
                is_solicited |= request.is_solicited;
            }
            if !goes_on {
                break;
            }
        }
        drop(guard);
        inbound.rings.set_landed(next);
        ring.acknowledge(next);
        if state.queue.len() != before {
            self.announce(state, is_solicited);
        }
        next.wrapping_sub(first)
    }

    /// Copies a request's bytes, and notes its effects in `guard`. Gives its receive's completion.
    #[inline(always)]
    fn land_one(
        &self,
        state: &mut State,
        inbound: &Inbound,
        guard: &QpGuard<'_>,
        sequences: Sequences,
        request: &Request,
        bytes: Span<'_, false>,
    ) -> Result<Option<Completion>, Obstacle> {
        let (context, len): (&QpContext, _) = (guard.slot, bytes.len() as u32);
        let is_ready = context.status().is_connected()
            && context.is_reached_as(inbound.qp_type)
            && context.traps() == 0
            && (guard.psn() == request.psn || !inbound.qp_type.is_reliable());
        is_ready.then_some(()).ok_or(Obstacle::Unusual)?;
        let wqe = match request.to.is_none() || request.immediate.is_some() {
            true if !self.has_room(state) => return Err(Obstacle::NotYet),
            true => Some(guard.hold().ok().flatten().ok_or(Obstacle::NotYet)?),
            false => None,
        };
        let permit = guard.lander_permit();

        let first = wqe
            .and_then(|wqe| wqe.list().next())
            .filter(|first| first.length >= len);
        let in_receive = |piece| inbound.receive_scope.local(piece, Access::LOCAL_WRITE);
        let staged = &mut state.staged;
        let place = match (request.to, first) {
            (Some(_), _) if !context.access().contains(Access::REMOTE_WRITE) => {
                return Err(Obstacle::Unusual);
            }
            _ if len == 0 => None,
            (Some(to), _) => Some((
                &mut staged.written,
                inbound.scope.remote(to, len, Access::REMOTE_WRITE),
            )),
            (None, Some(first)) => Some((
                &mut staged.received,
                in_receive(Sge {
                    length: len,
                    ..first
                }),
            )),
            (None, None) => {
                let wqe = wqe
                    .filter(|wqe| wqe.room() >= len.into())
                    .ok_or(Obstacle::Unusual)?;
                let mut rest = bytes;
                for piece in Sge::slice(wqe.list(), 0, len) {
                    self.copy(
                        &mut staged.received,
                        in_receive(piece),
                        rest,
                        sequences,
                        permit,
                    )?;
                    rest = rest.after(piece.length as usize);
                }
                None
            }
        };
        if let Some((cache, wanted)) = place {
            self.copy(cache, wanted, bytes, sequences, permit)?;
        }
        let opcode = if request.to.is_some() {
            CompletionOpcode::ReceiveWrite
        } else {
            CompletionOpcode::Receive
        };
        guard.set_psn(request.psn.after(inbound.mtu.packets(len)));
        Ok(wqe.map(|wqe| {
            let envelope = Envelope {
                notice: request.notice(),
                is_solicited: request.is_solicited,
                service_level: request.service_level,
                source: Qpn::default(),
                has_grh: false,
            };
            guard.consume();
            Completion {
                id: wqe.id(),
                qpn: inbound.scope.qpn,
                ..envelope.completion(opcode, len)
            }
        }))
    }

    #[inline(always)]
    fn copy(
        &self,
        cache: &mut LocalMrCache<true>,
        to: KeyUse,
        bytes: Span<'_, false>,
        sequences: Sequences,
        permit: Permit<'_>,
    ) -> Result<(), Obstacle> {
        let Some(buffer) = cache.open(
            || self.host(),
            #[inline(always)]
            || to,
        ) else {
            return Err(Obstacle::Unusual);
        };
        bytes
            .land_revocably(buffer.span(), sequences, permit)
            .map_err(|_| Obstacle::Unusual)
    }

    /// Lands all that can be of the ring at `index` of the list.
    fn land_all(&self, state: &mut State, index: usize) {
        let inbound = Arc::clone(&state.staged.inbound[index]);
        while inbound.rings.has_inbound()
            && self.land(state, &inbound, ThreadId::current(), u32::MAX, true) > 0
        {}
    }

    /// Tells the peers to stage no more, since the program is about to sleep.
    pub(super) fn close_inbound(&self, state: &mut State) {
        for index in 0..state.staged.inbound.len() {
            if state.staged.inbound[index].ring().is_polled() {
                state.staged.inbound[index].ring().set_polled(false);
                self.land_all(state, index);
            }
        }
    }
}

impl Membership {
    /// Lets the peer stage, if the program is polling the CQ. Says whether the ring is new to it.
    pub fn open_inbound(&self, inbound: Inbound) -> bool {
        let (cq, now) = (&*self.cq, Instant::now());
        let staged = &mut cq.state.lock().staged;
        if cq.was_polled.swap(false, Relaxed) {
            staged.last_polled = Some(now);
        }
        let is_polled = staged.last_polled.is_some_and(|time| now - time < LATELY);
        if !is_polled || cq.shared().is_armed_for(Arm::Solicited) {
            return false;
        }
        inbound.ring().set_polled(true);
        let is_new = staged.find(&inbound.rings).is_none();
        staged.inbound.extend(is_new.then(|| Arc::new(inbound)));
        cq.is_staging.store(true, Relaxed);
        is_new
    }

    /// Lands what waits in a ring, for a thread that is itself waiting for the peer.
    pub fn land_inbound(&self, rings: &Arc<Rings>) {
        if rings.has_inbound() {
            let state = &mut *self.cq.state.lock();
            if let Some(index) = state.staged.find(rings) {
                self.cq.land_all(state, index);
            }
        }
    }

    /// For a ring that no poll has moved for a while: lands what waits, and then tells the peer to
    /// stage no more. The ring is forgotten at the next call, since a request may have been on its way.
    /// Says whether there must be one.
    pub fn attend_inbound(&self, rings: &Arc<Rings>, closes: bool) -> bool {
        let was_polled = rings.inbound.get().is_some_and(|ring| ring.is_polled());
        if was_polled && !closes && !rings.has_inbound() {
            return true;
        }
        let state = &mut *self.cq.state.lock();
        let Some(index) = state.staged.find(rings) else {
            return false;
        };
        let ring = state.staged.inbound[index].ring();
        let was_polled = ring.is_polled();
        ring.set_polled(false);
        self.cq.land_all(state, index);
        if !was_polled {
            state.staged.inbound.swap_remove(index);
            self.cq.note_staging(state);
        }
        was_polled
    }
}
