//! Counting objects against their limits, and the users that keep an object from being destroyed.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Mutex};

use softverbs_model::{Error, Result};
use softverbs_os::{emergency_heap, lock};

/// The value of the user count of an object that has been destroyed.
const ENDED: u32 = u32::MAX;

/// A share of a count, given back when it is dropped.
#[derive(Debug)]
pub struct Claim {
    count: Arc<AtomicU32>,
    amount: u32,
}

impl Claim {
    fn new(count: &Arc<AtomicU32>, amount: u32, limit: u32) -> Option<Self> {
        let add = |now: u32| now.checked_add(amount).filter(|sum| *sum <= limit);
        count.fetch_update(AcqRel, Acquire, add).ok()?;
        Some(Self {
            count: Arc::clone(count),
            amount,
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.count.fetch_sub(self.amount, Release);
    }
}

/// One of the device's limits.
#[derive(Debug)]
pub struct Quota {
    what: &'static str,
    limit: u32,
    count: Arc<AtomicU32>,
}

impl Quota {
    pub fn new(what: &'static str, limit: u32) -> Self {
        Self {
            what,
            limit,
            count: Arc::default(),
        }
    }

    pub fn claim(&self, amount: u32) -> Result<Claim> {
        emergency_heap::check()?;
        Claim::new(&self.count, amount, self.limit).ok_or(Error::Exhausted {
            what: self.what,
            limit: self.limit.into(),
        })
    }
}

/// An object's reference count, and its own references to other objects and limits.
#[derive(Debug)]
pub struct Life {
    what: &'static str,
    users: Arc<AtomicU32>,
    claims: Mutex<Vec<Claim>>,
}

impl Life {
    pub fn new(what: &'static str, claims: Vec<Claim>) -> Self {
        Self {
            what,
            users: Arc::default(),
            claims: Mutex::new(claims),
        }
    }

    /// Keeps the object from being destroyed.
    pub fn claim(&self) -> Result<Claim> {
        Claim::new(&self.users, 1, ENDED - 1).ok_or(Error::NotLive(self.what))
    }

    /// Checks that it could be destroyed now.
    pub fn check_unused(&self) -> Result<()> {
        self.verdict(self.users.load(Acquire))
    }

    /// Begins its destruction, and returns the claims to drop when that is done.
    pub fn end(&self) -> Result<Vec<Claim>> {
        self.verdict(
            self.users
                .compare_exchange(0, ENDED, AcqRel, Acquire)
                .unwrap_or_else(|users| users),
        )?;
        Ok(std::mem::take(&mut lock(&self.claims)))
    }

    fn verdict(&self, users: u32) -> Result<()> {
        match users {
            0 => Ok(()),
            ENDED => Err(Error::NotLive(self.what)),
            _ => Err(Error::InUse(self.what)),
        }
    }
}
