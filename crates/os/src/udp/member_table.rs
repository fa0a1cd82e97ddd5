//! The member table of a shared UDP port: its members, their socket indexes, and their claims.
//!
//! The table is stored in the names of abstract sockets. The kernel lists those to anyone, even while
//! their owner is stopped, and removes them when it dies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::Addressee;
use crate::clock;
use crate::socket::SocketName;

/// Identifies a member. The upper half is a hash of its fabric's name, and the lower half is random.
pub type MemberId = u64;

/// Makes and lists the socket names for one address and port.
#[derive(Debug)]
pub struct PortNames(String);

impl PortNames {
    pub fn new(local: SocketAddr) -> Self {
        Self(format!("udp/{}/{}/", local.ip(), local.port()))
    }

    /// The name on which a member listens for the others.
    pub fn member(&self, id: MemberId) -> SocketName {
        SocketName::new(format_args!("{}{id:x}", self.0))
    }

    /// The name that publishes the index of a member's UDP socket.
    pub fn index(&self, id: MemberId, index: u32) -> SocketName {
        SocketName::new(format_args!("{}{id:x}/at/{index:x}", self.0))
    }

    /// The name that publishes a claim. It includes the time, because the newest claim to an addressee
    /// wins.
    pub fn claim(&self, id: MemberId, addressee: Addressee) -> SocketName {
        SocketName::new(format_args!(
            "{}{id:x}/has/{:x}/{:x}",
            self.0,
            addressee.0,
            clock() >> 10
        ))
    }

    pub fn read(&self) -> MemberTable {
        let mut member_table = MemberTable::default();
        for name in SocketName::all_under(&self.0) {
            member_table.enter(&name);
        }
        member_table
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct MemberTable {
    pub members: BTreeSet<MemberId>,
    indexes: BTreeMap<MemberId, u32>,
    claims: BTreeMap<Addressee, (u64, MemberId)>,
}

impl MemberTable {
    fn enter(&mut self, name: &str) -> Option<()> {
        let mut parts = name.split('/');
        let id = MemberId::from_str_radix(parts.next()?, 16).ok()?;
        self.members.insert(id);
        let (kind, number) = (parts.next()?, u32::from_str_radix(parts.next()?, 16).ok()?);
        match kind {
            // An index only falls, so if an old and a new name both exist, the lower index is current.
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

    /// The socket index for each claimed addressee.
    pub fn table(&self) -> BTreeMap<Addressee, u32> {
        (self.claims.iter())
            .filter_map(|(addressee, (_, id))| Some((*addressee, *self.indexes.get(id)?)))
            .collect()
    }
}
