//! The key table. What is read from it holds for as long as the key is [pinned](super::pins).

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::{ProcessView, pack, unpack};
use crate::model::{Access, Backing, Key, KeyFault, KeyProblem, KeyUse, Qpn, Region};
use crate::os::arena::Line;
use crate::os::sharing::Sharing;

/// The line of each key's [`KeySlot`], by the low bits of its id.
#[derive(FromBytes)]
#[repr(C)]
pub struct Directory([AtomicU32; 1 << 18]);

impl Directory {
    #[inline]
    fn cell(&self, id: u32) -> &AtomicU32 {
        &self.0[id as usize % self.0.len()]
    }

    /// Enters `line` under `id`, unless its cell is taken.
    pub fn insert(&self, id: u32, line: Line) -> bool {
        self.cell(id)
            .compare_exchange(0, line, Release, Relaxed)
            .is_ok()
    }

    pub fn remove(&self, id: u32) {
        self.cell(id).store(0, Release);
    }
}

/// One region or window. Its memory is never used for anything else.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct KeySlot {
    /// The lkey and the rkey, each 0 for none. They are written last and withdrawn first.
    keys: AtomicU64,
    pd: AtomicU32,
    access: AtomicU32,
    start: AtomicU64,
    len: AtomicU64,
    address: AtomicU64,
    backing: AtomicU32,
    qpn: AtomicU32,
    /// The line of its holes, or 0.
    holes: AtomicU32,
    /// Counts the times that what was published has ceased to hold.
    generation: AtomicU32,
    sharing: AtomicU32,
}

impl KeySlot {
    /// Makes `region` valid. The slot is withdrawn, and nobody uses it.
    pub fn publish(&self, region: &Region) {
        let (backing, address) = match region.backing {
            Backing::Pages(address) => (0, address),
            Backing::OnDemand(address) => (1, address),
            Backing::Null => (2, 0),
        };
        self.holes.store(0, Relaxed);
        self.share(Sharing::None);
        self.pd.store(region.pd, Relaxed);
        self.access.store(region.access.bits(), Relaxed);
        self.start.store(region.start, Relaxed);
        self.len.store(region.len, Relaxed);
        self.address.store(address, Relaxed);
        self.backing.store(backing, Relaxed);
        self.qpn
            .store(region.qpn.unwrap_or_default().get(), Relaxed);
        self.keys.store(
            pack(
                region.lkey.unwrap_or_default().0,
                region.rkey.unwrap_or_default().0,
            ),
            Release,
        );
    }

    /// Lets peers map a published region.
    pub fn share(&self, sharing: Sharing) {
        self.sharing.store(sharing as u32, Release);
    }

    /// Nobody may be using it.
    pub fn unshare(&self) {
        self.share(Sharing::None);
        self.generation.fetch_add(1, SeqCst);
    }

    /// The addresses that peers can map.
    #[inline]
    pub fn shared(&self) -> Range<u64> {
        let sharing = match self.sharing.load(Acquire) {
            0 => Sharing::None,
            1 => Sharing::WholePages,
            _ => Sharing::All,
        };
        let address = self.address.load(Relaxed);
        sharing.of(address..address.saturating_add(self.len.load(Relaxed)))
    }

    /// Gives a region of pages holes. Like on-demand memory, it then leaves the fast paths.
    pub fn set_holes(&self, line: Line) {
        self.holes.store(line, Release);
        self.backing.store(1, SeqCst);
        self.generation.fetch_add(1, SeqCst);
    }

    pub fn holes(&self) -> Option<Line> {
        Some(self.holes.load(Acquire)).filter(|line| *line != 0)
    }

    pub fn withdraw(&self) {
        self.keys.store(0, SeqCst);
        self.generation.fetch_add(1, SeqCst);
    }

    #[inline(always)]
    pub fn generation(&self) -> u32 {
        self.generation.load(SeqCst)
    }

    #[inline(always)]
    pub fn region(&self) -> Option<Region> {
        let keys = Some(self.keys.load(SeqCst)).filter(|keys| *keys != 0)?;
        let (lkey, rkey) = unpack(keys);
        let key = |key| (key != 0).then_some(Key(key));
        let address = self.address.load(Relaxed);
        Some(Region {
            lkey: key(lkey),
            rkey: key(rkey),
            pd: self.pd.load(Relaxed),
            access: Access::from_bits_retain(self.access.load(Relaxed)),
            start: self.start.load(Relaxed),
            len: self.len.load(Relaxed),
            backing: match self.backing.load(Relaxed) {
                0 => Backing::Pages(address),
                1 => Backing::OnDemand(address),
                _ => Backing::Null,
            },
            qpn: Some(Qpn::new(self.qpn.load(Relaxed))).filter(|qpn| qpn.get() != 0),
        })
    }
}

impl<'a> ProcessView<'a> {
    #[inline(always)]
    pub fn key_line(&self, key: Key) -> Line {
        self.header().keys.cell(key.id()).load(Acquire)
    }

    #[inline(always)]
    pub fn key_slot(&self, key: Key) -> Option<&'a KeySlot> {
        self.arena.get(self.key_line(key))
    }

    pub fn key_slots(self) -> impl Iterator<Item = &'a KeySlot> {
        let cells = self.header().keys.0.iter();
        cells.filter_map(move |cell| self.arena.get(cell.load(Acquire)))
    }

    /// Checks an access. The answer holds for as long as the key is pinned.
    #[inline(always)]
    pub fn check_key(&self, wanted: &KeyUse) -> Result<Backing, KeyFault> {
        let region = self
            .key_slot(wanted.key)
            .and_then(KeySlot::region)
            .ok_or(KeyProblem::Unknown);
        region
            .and_then(|region| region.check(wanted))
            .map_err(|problem| wanted.fault(problem))
    }
}
