//! Who shares a port, where each one's socket is, and what each claims.
//!
//! All of it is written in the names of abstract sockets. The kernel lists those for anyone, also
//! while their owner is stopped, and removes them when it dies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::Addressee;
use crate::clock;
use crate::socket::Name;

/// One process's name for itself on one port. Its upper half is its fabric's.
pub type MemberId = u64;

/// The names that belong to one address and port.
#[derive(Debug)]
pub struct Names(String);

impl Names {
    pub fn new(local: SocketAddr) -> Self {
        Self(format!("udp/{}/{}/", local.ip(), local.port()))
    }

    /// Where a member takes connections.
    pub fn member(&self, id: MemberId) -> Name {
        Name::new(format_args!("{}{id:x}", self.0))
    }

    pub fn index(&self, id: MemberId, index: u32) -> Name {
        Name::new(format_args!("{}{id:x}/at/{index:x}", self.0))
    }

    /// It says when it was made: of several claims to one addressee, the newest counts.
    pub fn claim(&self, id: MemberId, addressee: Addressee) -> Name {
        Name::new(format_args!(
            "{}{id:x}/has/{:x}/{:x}",
            self.0,
            addressee.0,
            clock() >> 10
        ))
    }

    pub fn read(&self) -> Roster {
        let mut roster = Roster::default();
        for name in Name::all_under(&self.0) {
            roster.enter(&name);
        }
        roster
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Roster {
    pub members: BTreeSet<MemberId>,
    indexes: BTreeMap<MemberId, u32>,
    claims: BTreeMap<Addressee, (u64, MemberId)>,
}

impl Roster {
    fn enter(&mut self, name: &str) -> Option<()> {
        let mut parts = name.split('/');
        let id = MemberId::from_str_radix(parts.next()?, 16).ok()?;
        self.members.insert(id);
        let (kind, number) = (parts.next()?, u32::from_str_radix(parts.next()?, 16).ok()?);
        match kind {
            // An index only falls, so of an old name and a new one the lower is true.
            "at" => {
                let index = self.indexes.entry(id).or_insert(number);
                *index = number.min(*index);
            }
            "has" => {
                let claim = (u64::from_str_radix(parts.next()?, 16).ok()?, id);
                let newest = self.claims.entry(Addressee(number)).or_insert(claim);
                *newest = claim.max(*newest);
            }
            _ => {}
        }
        Some(())
    }

    pub fn owner(&self, addressee: Addressee) -> Option<MemberId> {
        self.claims.get(&addressee).map(|(_, id)| *id)
    }

    /// The index of the socket that each claim leads to.
    pub fn table(&self) -> BTreeMap<Addressee, u32> {
        (self.claims.iter())
            .filter_map(|(addressee, (_, id))| Some((*addressee, *self.indexes.get(id)?)))
            .collect()
    }
}
