//! Where a completion goes once it is due: straight to a poll that has room for it, or else to the
//! private queue.

use super::{Cq, PrivateCqe, State};
use softverbs_model::Completion;
use softverbs_model::shake::Shaker;
use softverbs_os::clock;

pub(super) trait Sink {
    /// Whether one more can be added now.
    fn has_room(&mut self, cq: &Cq, state: &mut State) -> bool;

    /// Adds one, for which there is room.
    fn add(&mut self, cq: &Cq, state: &mut State, cqe: PrivateCqe);

    /// Whether it takes no more CQEs.
    fn is_satisfied(&self) -> bool;
}

/// The private queue.
pub(super) struct PrivateQueue;

impl Sink for PrivateQueue {
    fn has_room(&mut self, cq: &Cq, state: &mut State) -> bool {
        cq.has_room(state)
    }

    fn add(&mut self, cq: &Cq, state: &mut State, cqe: PrivateCqe) {
        cq.keep(state, cqe);
    }

    fn is_satisfied(&self) -> bool {
        false
    }
}

/// A poll, which hands up to `most` completions to `take`.
pub(super) struct Poll<F> {
    pub count: usize,
    pub most: usize,
    pub take: F,
}

impl<F: FnMut(usize, &Completion)> Poll<F> {
    /// Takes what waits in the private queue and in the shared ring, as far as there is room.
    #[inline(always)]
    pub fn take_waiting(&mut self, cq: &Cq, state: &mut State) {
        while self.count < self.most && (state.queue.len() > 0 || cq.drain_one(state).is_some()) {
            if let Some(completion) = state.queue.pop() {
                self.hand_out(state, completion);
            }
        }
    }

    #[inline(always)]
    fn hand_out(&mut self, state: &mut State, completion: Completion) {
        match &mut state.shaker {
            None => (self.take)(self.count, &completion),
            Some(shaker) => (self.take)(self.count, &scrambled(shaker, completion)),
        }
        self.count += 1;
    }
}

impl<F: FnMut(usize, &Completion)> Sink for Poll<F> {
    /// The CQEs of the private queue must go first, and are left to the next poll.
    #[inline(always)]
    fn has_room(&mut self, cq: &Cq, state: &mut State) -> bool {
        self.count < self.most && state.queue.len() == 0 && !cq.shared().has_overrun()
    }

    #[inline(always)]
    fn add(
        &mut self,
        cq: &Cq,
        state: &mut State,
        PrivateCqe {
            completion,
            member,
            wqes,
        }: PrivateCqe,
    ) {
        state.queue.members[member as usize].retire(wqes);
        let timestamp = if cq.has_timestamps { clock() } else { 0 };
        self.hand_out(
            state,
            Completion {
                timestamp,
                ..completion
            },
        );
    }

    #[inline(always)]
    fn is_satisfied(&self) -> bool {
        self.count >= self.most
    }
}

/// A completion as `--shake` shows it to the program.
#[inline(never)]
fn scrambled(shaker: &mut Shaker, mut completion: Completion) -> Completion {
    shaker.scramble(&mut completion);
    completion
}
