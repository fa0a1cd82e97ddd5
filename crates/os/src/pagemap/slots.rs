//! A slab with generational keys. It grows in small chunks, so that the page map's pool is never asked
//! for one large block.

/// A value's index in the lower half, and in the upper half a serial number that tells it from earlier
/// values at that index.
pub type Id = u64;

const CHUNK: usize = 256;

enum Slot<T> {
    Free { next: Option<u32> },
    Used { serial: u32, value: T },
}

pub struct Slots<T> {
    chunks: Vec<Vec<Slot<T>>>,
    first_free: Option<u32>,
    last_serial: u32,
    len: usize,
}

impl<T> Slots<T> {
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

    fn slot(&mut self, place: u32) -> &mut Slot<T> {
        &mut self.chunks[place as usize / CHUNK][place as usize % CHUNK]
    }

    pub fn insert(&mut self, value: T) -> Id {
        // If no entry is free, all `len` entries are in use, and the new one goes at the end.
        let place = self.first_free.unwrap_or(self.len as u32);
        if self.first_free.is_none() {
            if self.len.is_multiple_of(CHUNK) {
                self.chunks.push(Vec::with_capacity(CHUNK));
            }
            self.chunks[self.len / CHUNK].push(Slot::Free { next: None });
        }
        let serial = self.last_serial.wrapping_add(1);
        let old = std::mem::replace(self.slot(place), Slot::Used { serial, value });
        if let Slot::Free { next } = old {
            self.first_free = next;
        }
        (self.last_serial, self.len) = (serial, self.len + 1);
        u64::from(serial) << 32 | u64::from(place)
    }

    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.get(id)?;
        let next = self.first_free.replace(id as u32);
        self.len -= 1;
        match std::mem::replace(self.slot(id as u32), Slot::Free { next }) {
            Slot::Used { value, .. } => Some(value),
            Slot::Free { .. } => None,
        }
    }

    pub fn get(&self, id: Id) -> Option<&T> {
        let place = id as u32 as usize;
        match &self.chunks[place / CHUNK][place % CHUNK] {
            Slot::Used { serial, value } if u64::from(*serial) == id >> 32 => Some(value),
            _ => None,
        }
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        match self.slot(id as u32) {
            Slot::Used { serial, value } if u64::from(*serial) == id >> 32 => Some(value),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_id_does_not_find_the_next_value_in_its_place() {
        let mut slots = Slots::new();
        let ids = Vec::from_iter((0..600).map(|value| slots.insert(value)));
        assert_eq!(slots.remove(ids[300]), Some(300));
        let (again, new) = (slots.insert(-1), slots.insert(-2));
        assert_eq!((again as u32, new as u32), (300, 600));
        let found = [ids[300], again, ids[599]].map(|id| slots.get(id).copied());
        assert_eq!(found, [None, Some(-1), Some(599)]);
    }
}
