//! A slab with generational keys. It grows in small chunks, so that the page map's pool is never asked
//! for one large block.

/// A value's index in the lower half, and in the upper half a serial number that tells it from earlier
/// values at that index.
pub type SlabKey = u64;

const CHUNK: usize = 256;

enum SlabEntry<T> {
    Free { next: Option<u32> },
    Used { serial: u32, value: T },
}

pub struct ChunkedSlab<T> {
    chunks: Vec<Vec<SlabEntry<T>>>,
    first_free: Option<u32>,
    last_serial: u32,
    len: usize,
}

impl<T> ChunkedSlab<T> {
    pub fn new() -> Self {
        Self {
            chunks: Vec::new(),
            first_free: None,
            last_serial: 0,
            len: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn entry(&mut self, index: u32) -> &mut SlabEntry<T> {
        &mut self.chunks[index as usize / CHUNK][index as usize % CHUNK]
    }

    pub fn insert(&mut self, value: T) -> SlabKey {
        // If no entry is free, all `len` entries are in use, and the new one goes at the end.
        let index = self.first_free.unwrap_or(self.len as u32);
        if self.first_free.is_none() {
            if self.len.is_multiple_of(CHUNK) {
                self.chunks.push(Vec::with_capacity(CHUNK));
            }
            self.chunks[self.len / CHUNK].push(SlabEntry::Free { next: None });
        }
        let serial = self.last_serial.wrapping_add(1);
        let old = std::mem::replace(self.entry(index), SlabEntry::Used { serial, value });
        if let SlabEntry::Free { next } = old {
            self.first_free = next;
        }
        (self.last_serial, self.len) = (serial, self.len + 1);
        u64::from(serial) << 32 | u64::from(index)
    }

    pub fn remove(&mut self, id: SlabKey) -> Option<T> {
        self.get(id)?;
        let next = self.first_free.replace(id as u32);
        self.len -= 1;
        match std::mem::replace(self.entry(id as u32), SlabEntry::Free { next }) {
            SlabEntry::Used { value, .. } => Some(value),
            SlabEntry::Free { .. } => None,
        }
    }

    pub fn get(&self, id: SlabKey) -> Option<&T> {
        let index = id as u32 as usize;
        match &self.chunks[index / CHUNK][index % CHUNK] {
            SlabEntry::Used { serial, value } if u64::from(*serial) == id >> 32 => Some(value),
            _ => None,
        }
    }

    pub fn get_mut(&mut self, id: SlabKey) -> Option<&mut T> {
        match self.entry(id as u32) {
            SlabEntry::Used { serial, value } if u64::from(*serial) == id >> 32 => Some(value),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_key_does_not_find_the_next_value_at_its_index() {
        let mut slab = ChunkedSlab::new();
        let ids = Vec::from_iter((0..600).map(|value| slab.insert(value)));
        assert_eq!(slab.remove(ids[300]), Some(300));
        let (again, new) = (slab.insert(-1), slab.insert(-2));
        assert_eq!((again as u32, new as u32), (300, 600));
        let found = [ids[300], again, ids[599]].map(|id| slab.get(id).copied());
        assert_eq!(found, [None, Some(-1), Some(599)]);
    }
}
