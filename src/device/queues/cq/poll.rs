//! Taking completions.

use std::sync::atomic::Ordering::Relaxed;

use super::{Cq, State};
use crate::device::pacing;
use crate::model::Completion;
use crate::model::trace::{Event, Handle};
use crate::os::trace;

impl Cq {
    /// Hands at most `most` completions to `take`, and says how many.
    #[inline(always)]
    pub fn poll(&self, most: usize, take: impl FnMut(usize, &Completion)) -> usize {
        pacing::poll(
            #[inline(always)]
            |turn| {
                if !self.was_polled.load(Relaxed) {
                    self.was_polled.store(true, Relaxed);
                }
                let wire = &self.device.wire;
                if self.shared().has_any()
                    || wire.is_polled() && self.read_wire()
                    || self.is_staging.load(Relaxed)
                {
                    return self.poll_some(most, turn, take);
                }
                turn.found_nothing(wire.is_polled());
                0
            },
        )
    }

    #[inline(never)]
    fn read_wire(&self) -> bool {
        self.device.wire.poll(&self.device) && self.shared().has_any()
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
        let (head, is_stream) = (state.head, turn.is_stream());
        let (landed, late) = self.serve_rings(state, most, &turn);
        let mut count = 0;
        while count < most
            && let Some(completion) = self.next(state)
        {
            take(count, &completion);
            count += 1;
        }
        let arrivals = landed + state.head.wrapping_sub(head);
        let is_drained = is_stream && landed > 0 && !state.staged.has_inbound();
        if count > 0 {
            self.publish(state);
        }
        drop(guard);
        match count as u32 + arrivals {
            0 => turn.found_nothing(self.device.wire.is_polled()),
            _ => turn.found(arrivals, is_drained),
        }
        if let Some(qp) = late {
            qp.hasten_staged();
        }
        count
    }

    /// Takes the oldest completion, for the program.
    #[inline(always)]
    fn next(&self, state: &mut State) -> Option<Completion> {
        while state.queue.len() == 0 {
            self.absorb_one(state)?;
        }
        let mut completion = state.queue.pop()?;
        trace::emit(|| Event::Polled {
            cq: Handle(self.source.tag()),
            completion,
        });
        if let Some(shaker) = &mut state.shaker {
            shaker.scramble(&mut completion);
        }
        Some(completion)
    }
}
