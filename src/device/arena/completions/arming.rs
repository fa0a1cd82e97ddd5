//! The word that arms a CQ, and the event that the next completion then raises.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use super::Completions;
use crate::device::arena::{ProcessView, pack, unpack};
use crate::device::link::shm::Attend;
use crate::os::bell;

/// What makes an armed CQ fire. The greater includes the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    Solicited = 1,
    Any = 2,
}

impl Completions {
    pub fn arm(&self, arm: Arm) {
        let widen = |word| {
            let (armed, fired) = unpack(word);
            Some(pack(armed.max(arm as u32), fired))
        };
        let _ = self.arm.fetch_update(Relaxed, Relaxed, widen);
        // Pairs with the fence in `notify`: the next poll sees the entry, or its producer sees this.
        fence(SeqCst);
    }

    /// Raises the completion event, if the CQ is armed for a completion that has just been added.
    #[inline(always)]
    pub fn notify<'a>(&self, host: impl FnOnce() -> ProcessView<'a>, is_solicited: bool) {
        let bell = self.setup.bell.load(Relaxed);
        if bell != 0 {
            self.fire(host(), bell, is_solicited);
        }
    }

    #[inline(never)]
    fn fire(&self, host: ProcessView<'_>, bell: u64, is_solicited: bool) {
        fence(SeqCst);
        let least = if is_solicited {
            Arm::Solicited
        } else {
            Arm::Any
        };
        let fire = |word| {
            let (armed, fired) = unpack(word);
            (armed >= least as u32).then(|| pack(0, fired.wrapping_add(1)))
        };
        if self.arm.fetch_update(Release, Relaxed, fire).is_ok() {
            let index = self.setup.index.load(Relaxed);
            if !bell::ring(host.me.sender(), bell, index) {
                host.ring(Attend::CqEvent(index));
            }
        }
    }

    pub fn is_armed_for(&self, arm: Arm) -> bool {
        unpack(self.arm.load(Relaxed)).0 >= arm as u32
    }

    /// How many completion events it has raised.
    pub fn fired(&self) -> u32 {
        unpack(self.arm.load(Acquire)).1
    }
}
