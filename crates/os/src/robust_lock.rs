//! A lock in shared memory that survives the death of its holder.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::identity::{ProcessIdentity, ProcessTag};
use super::wait;

/// A lock whose word identifies its holder. Nobody sleeps on it: a caller that cannot take it retries
/// later.
#[derive(Debug, Default, zerocopy::FromBytes)]
#[repr(transparent)]
pub struct RobustLock(AtomicU32);

/// Holds a [`RobustLock`].
#[derive(Debug)]
pub struct RobustGuard<'a> {
    lock: &'a RobustLock,
}

impl RobustLock {
    /// Takes the lock for `name`, which must not be 0. On failure, returns the name of the holder.
    #[inline]
    pub fn take(&self, name: u32) -> Result<RobustGuard<'_>, u32> {
        self.replace(0, name).or_else(|_| self.take_contended(name))
    }

    /// Spins briefly, because a running holder releases the lock sooner than a retry could be
    /// scheduled.
    #[cold]
    fn take_contended(&self, name: u32) -> Result<RobustGuard<'_>, u32> {
        let held = wait::spin_briefly(Duration::ZERO, || {
            self.holder()
                .is_none()
                .then(|| self.replace(0, name).ok())?
        });
        held.map_or_else(|| self.replace(0, name), Ok)
    }

    /// Takes the lock from `old`, who must be unable to use it again.
    #[inline]
    pub fn replace(&self, old: u32, name: u32) -> Result<RobustGuard<'_>, u32> {
        self.0
            .compare_exchange(old, name, Acquire, Relaxed)
            .map(|_| RobustGuard { lock: self })
    }

    /// Takes the lock for this process. The flag says whether it was taken from a holder that had died.
    #[inline]
    pub fn take_as(&self, me: &ProcessIdentity) -> Result<(RobustGuard<'_>, bool), ProcessTag> {
        match self.take(me.tag().0) {
            Ok(held) => Ok((held, false)),
            Err(other) if me.is_dead(ProcessTag(other)) => match self.replace(other, me.tag().0) {
                Ok(held) => Ok((held, true)),
                Err(_) => Err(ProcessTag(other)),
            },
            Err(other) => Err(ProcessTag(other)),
        }
    }

    pub fn holder(&self) -> Option<u32> {
        Some(self.0.load(Relaxed)).filter(|name| *name != 0)
    }
}

impl Drop for RobustGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.lock.0.store(0, Release);
    }
}

#[cfg(test)]
mod tests {
    use softverbs_model::QpnBlock;

    use super::*;

    #[test]
    fn a_lock_is_taken_from_a_dead_holder_and_not_from_a_live_one() {
        let (me, other) = (
            ProcessIdentity::new(QpnBlock(1)).unwrap(),
            ProcessIdentity::new(QpnBlock(2)).unwrap(),
        );
        let lock = RobustLock::default();
        std::mem::forget(lock.take_as(&other).unwrap());
        assert_eq!(lock.take_as(&me).unwrap_err(), other.tag());
        drop(other);
        let (held, was_abandoned) = lock.take_as(&me).unwrap();
        assert!(was_abandoned);
        drop(held);
        assert_eq!(lock.holder(), None);
    }
}
