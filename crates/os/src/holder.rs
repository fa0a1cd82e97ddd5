//! Locks that survive their holder.
//!
//! A lock in shared memory holds the number of the process that has it. Each process binds an
//! abstract socket named after its number, which the kernel frees when the process dies or execs.
//! So anyone can ask whether a holder lives, with no help from it or from the lock's owner.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use std::time::Duration;

use super::socket::{Name, Probe};
use super::{Doing, Fd, random, wait};
use softverbs_model::{Block, Result};

/// Names a process: its block, and a random number that tells it from the block's earlier owners.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder(pub u32);

impl Holder {
    pub fn block(self) -> Block {
        Block((self.0 >> 23) as u16)
    }

    fn name(self) -> Name {
        Name::new(format_args!("alive/{:08x}", self.0))
    }
}

/// This process as a holder.
#[derive(Debug)]
pub struct Identity {
    holder: Holder,
    sign: Fd,
    probe: Probe,
}

impl Identity {
    pub fn new(block: Block) -> Result<Self> {
        let holder = Holder(u32::from(block.0) << 23 | random() as u32 >> 9);
        let sign = holder.name().claim().doing("open a socket")?;
        Ok(Self {
            holder,
            sign,
            probe: Probe::new().doing("open a socket")?,
        })
    }

    #[inline]
    pub fn holder(&self) -> Holder {
        self.holder
    }

    /// A socket that can send a datagram to any name.
    pub fn sender(&self) -> &Fd {
        &self.sign
    }

    /// Whether `holder` can never run another instruction. A stopped process is not dead.
    pub fn is_dead(&self, holder: Holder) -> bool {
        holder != self.holder && !self.probe.is_claimed(&holder.name())
    }

    pub fn probe(&self) -> &Probe {
        &self.probe
    }
}

/// A lock whose word names its holder. Nobody sleeps on it: whoever cannot have it comes back later.
#[derive(Debug, Default, zerocopy::FromBytes)]
#[repr(transparent)]
pub struct Lock(AtomicU32);

/// Holds a [`Lock`].
#[derive(Debug)]
pub struct Held<'a> {
    lock: &'a Lock,
}

impl Lock {
    /// Takes the lock for `name`, which is not 0, or gives the name that has it.
    #[inline]
    pub fn take(&self, name: u32) -> Result<Held<'_>, u32> {
        self.replace(0, name).or_else(|_| self.take_contended(name))
    }

    /// A running holder is gone in less time than it takes to schedule another attempt.
    #[cold]
    fn take_contended(&self, name: u32) -> Result<Held<'_>, u32> {
        let held = wait::briefly(Duration::ZERO, || {
            self.holder()
                .is_none()
                .then(|| self.replace(0, name).ok())?
        });
        held.map_or_else(|| self.replace(0, name), Ok)
    }

    /// Takes the lock from `old`, who must be unable to use it again.
    #[inline]
    pub fn replace(&self, old: u32, name: u32) -> Result<Held<'_>, u32> {
        self.0
            .compare_exchange(old, name, Acquire, Relaxed)
            .map(|_| Held { lock: self })
    }

    /// Takes the lock for this process, from a dead holder if need be. Says whether it did that.
    #[inline]
    pub fn take_as(&self, me: &Identity) -> Result<(Held<'_>, bool), Holder> {
        match self.take(me.holder.0) {
            Ok(held) => Ok((held, false)),
            Err(other) if me.is_dead(Holder(other)) => match self.replace(other, me.holder.0) {
                Ok(held) => Ok((held, true)),
                Err(_) => Err(Holder(other)),
            },
            Err(other) => Err(Holder(other)),
        }
    }

    pub fn holder(&self) -> Option<u32> {
        Some(self.0.load(Relaxed)).filter(|name| *name != 0)
    }
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        self.lock.0.store(0, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_is_taken_from_a_dead_holder_and_not_from_a_live_one() {
        let (me, other) = (
            Identity::new(Block(1)).unwrap(),
            Identity::new(Block(2)).unwrap(),
        );
        let lock = Lock::default();
        std::mem::forget(lock.take_as(&other).unwrap());
        assert_eq!(lock.take_as(&me).unwrap_err(), other.holder());
        drop(other);
        let (held, was_abandoned) = lock.take_as(&me).unwrap();
        assert!(was_abandoned);
        drop(held);
        assert_eq!(lock.holder(), None);
    }
}
