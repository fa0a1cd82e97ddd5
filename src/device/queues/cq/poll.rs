//! Taking completions, and putting the messages that rode with them in their buffers.

use std::sync::atomic::AtomicU64;

use slab::Slab;

use super::{Cq, Kept, Member, Parcels, State};
use crate::device::arena::completions::Parcel;
use crate::device::memory::access::Scope;
use crate::device::pacing;
use crate::model::trace::{Event, Handle};
use crate::model::{Completion, Qpn, Refusal, Status};
use crate::os::span::Span;
use crate::os::{log, trace};

impl Cq {
    /// Hands at most `most` completions to `take`, and says how many.
    #[inline(always)]
    pub fn poll(&self, most: usize, take: impl FnMut(usize, &Completion)) -> usize {
        pacing::poll(
            #[inline(always)]
            |turn| {
                let wire = &self.device.wire;
                if self.shared().has_any(self.host()) || wire.is_polled() && self.read_wire() {
                    return self.poll_some(most, turn, take);
                }
                turn.found_nothing(wire.is_polled());
                0
            },
        )
    }

    #[inline(never)]
    fn read_wire(&self) -> bool {
        self.device.wire.poll(&self.device) && self.shared().has_any(self.host())
    }

    #[inline(never)]
    fn poll_some(
        &self,
        most: usize,
        turn: pacing::Turn<'_>,
        mut take: impl FnMut(usize, &Completion),
    ) -> usize {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let (mut count, head, is_stream) = (0, state.head, turn.is_stream());
        let is_plain = state.shaker.is_none() && !trace::is_on();
        while count < most {
            if is_stream {
                state.rings.ring().prefetch(state.head);
            }
            if is_plain && let Some(completion) = self.next_plain(state) {
                take(count, &completion);
            } else if (!state.kept.is_empty() || state.rings.ring().has(state.head))
                && let Some(completion) = self.next(state)
            {
                take(count, &completion);
            } else {
                break;
            }
            count += 1;
        }
        let arrivals = state.head.wrapping_sub(head);
        let is_drained = is_stream && arrivals > 0 && !state.rings.ring().has(state.head);
        self.publish(guard);
        turn.found(arrivals, is_drained);
        count
    }

    /// As [`Cq::next`], for the two usual kinds: one of our own, or a short message for a QP.
    #[inline(always)]
    fn next_plain(&self, state: &mut State) -> Option<Completion> {
        if !state.kept.is_empty() {
            let kept = state.kept.pop_front_if(|kept| kept.parked.is_none())?;
            state.retire(&kept);
            return Some(kept.completion);
        }
        let short = self.shared().read_short(state.rings.ring(), state.head)?;
        let member = state.members.get(short.member as usize)?;
        let scope = Scope {
            pd: member.pd,
            qpn: member.qp.as_ref()?.0,
        };
        let buffer = state.pass.open(|| self.host(), scope, short.piece)?;
        buffer.span().bytes().copy_from(Span::of_words(short.data));
        member.retire(1);
        state.head = state.head.wrapping_add(1);
        Some(Completion {
            qpn: scope.qpn,
            ..short.completion
        })
    }

    /// Takes the oldest completion, for the program.
    #[inline(never)]
    fn next(&self, state: &mut State) -> Option<Completion> {
        let oldest = state.kept.pop_front();
        let mut kept = oldest.or_else(|| self.next_arrival(state, Parcels::Scatter))?;
        self.unpark(&state.members, &mut kept);
        state.retire(&kept);
        trace::emit(|| Event::Polled {
            cq: Handle(self.source.tag()),
            completion: kept.completion,
        });
        if let Some(shaker) = &mut state.shaker {
            shaker.scramble(&mut kept.completion);
        }
        Some(kept.completion)
    }

    /// Takes the next entry of the shared ring.
    #[inline(always)]
    pub(super) fn next_arrival(&self, state: &mut State, parcels: Parcels) -> Option<Kept> {
        let arrival = self.shared().read(self.host(), state.head)?;
        state.head = state.head.wrapping_add(1);
        let (mut completion, mut parked) = (arrival.completion, None);
        match state.members.get(arrival.member as usize) {
            Some(member) => {
                match member.qp {
                    Some((qpn, _)) => completion.qpn = qpn,
                    None => completion.source = Qpn::default(),
                }
                if let Parcels::Park = parcels {
                    parked = arrival.parcel.copy();
                }
                if parked.is_none() {
                    self.scatter(arrival.parcel, member, &mut completion);
                }
            }
            None => completion.status = Status::General,
        }
        self.shared().release(&arrival);
        Some(Kept {
            completion,
            member: arrival.member,
            slots: 1,
            parked,
        })
    }

    #[inline(always)]
    pub(super) fn unpark(&self, members: &Slab<Member>, kept: &mut Kept) {
        if let Some(words) = kept.parked.take() {
            self.scatter_parked(&words, &members[kept.member as usize], &mut kept.completion);
        }
    }

    #[cold]
    fn scatter_parked(&self, words: &[AtomicU64], member: &Member, completion: &mut Completion) {
        self.scatter(Parcel(words), member, completion);
    }

    /// Puts a parcel's bytes in the receive buffer, or fails its completion.
    #[inline(always)]
    fn scatter(&self, parcel: Parcel<'_>, member: &Member, completion: &mut Completion) {
        let scope = Scope {
            pd: member.pd,
            qpn: completion.qpn,
        };
        for (piece, words) in parcel {
            loop {
                let copied = self.host().with_piece::<true, _>(scope, piece, |buffer| {
                    buffer.copy_from(Span::of_words(words));
                    Ok(())
                });
                match copied {
                    Ok(()) => break,
                    // Only our own threads can hold the pins that we need.
                    Err(Refusal::Busy) => std::thread::yield_now(),
                    Err(refusal) => {
                        completion.status = self.lost(refusal, scope.qpn);
                        return;
                    }
                }
            }
        }
    }

    #[cold]
    fn lost(&self, refusal: Refusal, qpn: Qpn) -> Status {
        if let Refusal::Fault(fault) = refusal {
            let text = format_args!(
                "QP {qpn}: a receive's region was deregistered before its completion was polled: {fault}"
            );
            self.device
                .log()
                .warn(log::kind("deregistered before the poll"), text);
        }
        Status::LocalProtection
    }
}
