//! Which QPs of a process are attached to which multicast groups. Only the owner writes it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use softverbs_model::{Gid, Limits, Qpn};

#[derive(FromBytes)]
#[repr(C)]
pub struct Groups {
    /// The number of entries that have ever been used.
    used: AtomicU32,
    attachments: [Attachment; Limits::DEFAULT.max_total_mcast_qp_attach as usize],
}

#[derive(FromBytes)]
#[repr(C)]
struct Attachment {
    /// The attached QP, or 0 while the entry is free.
    qpn: AtomicU32,
    group: [AtomicU64; 2],
}

impl Attachment {
    fn get(&self) -> Option<(Gid, Qpn)> {
        let qpn = Some(self.qpn.load(Acquire)).filter(|qpn| *qpn != 0)?;
        let [high, low] = self
            .group
            .each_ref()
            .map(|half| u128::from(half.load(Relaxed)));
        Some((Gid((high << 64 | low).to_be_bytes()), Qpn::new(qpn)))
    }
}

impl Groups {
    fn used(&self) -> impl Iterator<Item = &Attachment> {
        self.attachments
            .iter()
            .take(self.used.load(Acquire) as usize)
    }

    pub fn all(&self) -> impl Iterator<Item = (Gid, Qpn)> {
        self.used().filter_map(Attachment::get)
    }

    pub fn members(&self, group: Gid) -> impl Iterator<Item = Qpn> {
        self.all()
            .filter(move |(gid, _)| *gid == group)
            .map(|(_, qpn)| qpn)
    }

    /// Does nothing if the table is full.
    pub fn attach(&self, group: Gid, qpn: Qpn) {
        let mut attachments = self.attachments.iter().zip(1..);
        if let Some((free, used)) = attachments.find(|(attachment, _)| attachment.get().is_none()) {
            let group = u128::from_be_bytes(group.0);
            free.group[0].store((group >> 64) as u64, Relaxed);
            free.group[1].store(group as u64, Relaxed);
            free.qpn.store(qpn.get(), Release);
            self.used.fetch_max(used, Release);
        }
    }

    pub fn detach(&self, group: Gid, qpn: Qpn) {
        for attachment in self
            .used()
            .filter(|attachment| attachment.get() == Some((group, qpn)))
        {
            attachment.qpn.store(0, Release);
        }
    }
}
