//! The completions that a CQ keeps in private memory, in the order in which they are polled.

use slab::Slab;

use super::Member;
use super::fifo::Fifo;
use softverbs_model::Completion;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PrivateCqe {
    pub completion: Completion,
    pub member: u32,
    /// How many WQEs polling it frees.
    pub wqes: u32,
}

/// Discarded completions stay until they are reached, or outnumber the others. So ending a QP takes
/// no longer for the completions of other QPs.
#[derive(Default)]
pub(super) struct CqeQueue {
    pub members: Slab<Member>,
    /// The CQEs, each with its sequence number.
    entries: Fifo<(u64, PrivateCqe)>,
    next_number: u64,
    /// How many CQEs have not been discarded.
    len: u32,
}

fn is_live(members: &Slab<Member>, (number, cqe): &(u64, PrivateCqe)) -> bool {
    members
        .get(cqe.member as usize)
        .is_some_and(|member| *number >= member.first)
}

impl CqeQueue {
    pub fn join(&mut self, mut member: Member) -> u32 {
        member.first = self.next_number;
        self.members.insert(member) as u32
    }

    #[inline(always)]
    pub fn len(&self) -> u32 {
        self.len
    }

    /// Returns whether there is memory for one more.
    #[inline(always)]
    pub fn reserve(&mut self) -> bool {
        self.entries.reserve()
    }

    /// Adds a CQE. One for a work queue that does not exist, which only a damaged arena has, is dropped.
    #[inline(always)]
    pub fn push(&mut self, cqe: PrivateCqe) {
        if let Some(member) = self.members.get_mut(cqe.member as usize) {
            member.unpolled = (
                member.unpolled.0 + 1,
                member.unpolled.1.wrapping_add(cqe.wqes),
            );
            self.entries.push((self.next_number, cqe));
            (self.next_number, self.len) = (self.next_number + 1, self.len + 1);
        }
    }

    /// Takes the oldest CQE, and frees its WQEs.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Completion> {
        loop {
            let (number, cqe) = self.entries.pop()?;
            if let Some(member) = self
                .members
                .get_mut(cqe.member as usize)
                .filter(|it| number >= it.first)
            {
                member.unpolled = (
                    member.unpolled.0 - 1,
                    member.unpolled.1.wrapping_sub(cqe.wqes),
                );
                member.retire(cqe.wqes);
                self.len -= 1;
                return Some(cqe.completion);
            }
        }
    }

    /// Discards the CQEs of one work queue, and frees their WQEs.
    pub fn discard(&mut self, member: u32) {
        let member = &mut self.members[member as usize];
        let (count, wqes) = std::mem::take(&mut member.unpolled);
        member.retire(wqes);
        member.first = self.next_number;
        self.len -= count;
        if self.entries.len() > 2 * self.len as usize {
            self.entries.retain(|entry| is_live(&self.members, entry));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Completion> {
        (self
            .entries
            .iter()
            .filter(|entry| is_live(&self.members, entry)))
        .map(|(_, cqe)| &cqe.completion)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use softverbs_os::arena::Arena;
    use softverbs_os::heap::{ArenaArc, Heap};

    use super::*;

    #[test]
    fn ending_every_qp_visits_each_unpolled_completion_at_most_twice() {
        const QPS: u32 = 15_000;
        const EACH: u32 = 4;
        let heap = Heap::new::<u64>(Arc::new(Arena::create().unwrap()));
        let retired = ArenaArc::zeroed(&heap).unwrap();
        let mut queue = CqeQueue::default();
        let members =
            Vec::from_iter((0..QPS).map(|_| queue.join(Member::new(None, &retired, false))));
        for member in members.repeat(EACH as usize) {
            queue.push(PrivateCqe {
                completion: Completion::default(),
                member,
                wqes: 1,
            });
        }
        // A pass over the entries shows in their number, since it drops those of the QP that ends.
        let mut visited = 0;
        for member in members {
            let before = queue.entries.len();
            queue.discard(member);
            visited += if queue.entries.len() < before {
                before
            } else {
                0
            };
        }
        assert_eq!((queue.len(), queue.entries.len()), (0, 0));
        assert!(
            visited <= (2 * QPS * EACH) as usize,
            "{visited} entries were visited"
        );
    }
}
