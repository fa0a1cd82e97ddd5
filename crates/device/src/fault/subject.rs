//! The QP and the peer of a call, request or packet, by which a fault can select it.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use softverbs_model::{AddressVector, Gid, Qpn};

/// A fault that selects by a field that is `None` here does not fire.
#[derive(Clone, Copy, Debug, Default)]
pub struct Subject {
    /// Our own QP. The rest need not be given for a connected one.
    pub qp: Option<Qpn>,
    pub peer: Option<Gid>,
    pub peer_qp: Option<Qpn>,
}

impl Subject {
    pub fn of(qpn: Qpn) -> Self {
        Self {
            qp: Some(qpn),
            ..Self::default()
        }
    }

    /// What QP `qpn` sends to QP `peer` at `address`. A LID can lead only to this host.
    pub fn toward(qpn: Qpn, address: &AddressVector, peer: Qpn) -> Self {
        let here = IpAddr::from(Ipv4Addr::LOCALHOST).into();
        Self {
            qp: Some(qpn),
            peer: Some(address.global.map_or(here, |route| route.destination)),
            peer_qp: Some(peer),
        }
    }
}

/// A subject, with all that is known of it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct KnownSubject {
    pub subject: Subject,
    /// The QP's place in the order of creation.
    pub place: Option<u64>,
    pub is_wired: bool,
}

/// The QPs of a device. One that is destroyed stays until its number is used again.
#[derive(Debug, Default)]
pub(super) struct Qps {
    pub known: HashMap<Option<Qpn>, KnownSubject>,
    created: u64,
}

impl Qps {
    pub fn create(&mut self, subject: Subject) {
        self.created += 1;
        let known = KnownSubject {
            subject,
            place: Some(self.created),
            is_wired: false,
        };
        self.known.insert(subject.qp, known);
    }

    pub fn connect(&mut self, subject: Subject, is_wired: bool) {
        if let Some(known) = self.known.get_mut(&subject.qp) {
            (known.subject, known.is_wired) = (subject, is_wired);
        }
    }

    pub fn complete(&self, given: &Subject) -> KnownSubject {
        let known = self.known.get(&given.qp).copied().unwrap_or_default();
        let subject = Subject {
            qp: given.qp,
            peer: given.peer.or(known.subject.peer),
            peer_qp: given.peer_qp.or(known.subject.peer_qp),
        };
        KnownSubject { subject, ..known }
    }
}
