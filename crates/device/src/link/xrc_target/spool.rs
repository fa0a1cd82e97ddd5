//! A sparse file in memory, with a shelf for the bytes of one message at each index.

use rustix::fs::{FallocateFlags, MemfdFlags};
use softverbs_model::Result;
use softverbs_os::{Doing, Fd, check_file_size};

/// The length of the longest message.
const SHELF: u64 = 1 << 31;

#[derive(Debug)]
pub struct Spool(pub Fd);

impl Spool {
    pub fn create() -> Result<Self> {
        Fd::open(|| rustix::fs::memfd_create("softverbs-spool", MemfdFlags::CLOEXEC))
            .doing("create shared memory")
            .map(Self)
    }

    /// Says whether all the bytes are there now.
    pub fn write(&self, index: u32, offset: usize, bytes: &[u8]) -> bool {
        let start = u64::from(index) * SHELF + offset as u64;
        check_file_size(start + bytes.len() as u64).is_ok()
            && rustix::io::pwrite(&self.0, bytes, start) == Ok(bytes.len())
    }

    /// The first `len` bytes of a shelf.
    pub fn read(&self, index: u32, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        let mut start = u64::from(index) * SHELF;
        // One call moves a little less than a shelf holds.
        for chunk in bytes.chunks_mut(1 << 30) {
            (rustix::io::pread(&self.0, &mut *chunk, start) == Ok(chunk.len())).then_some(())?;
            start += chunk.len() as u64;
        }
        Some(bytes)
    }

    /// Gives a shelf's memory back.
    pub fn clear(&self, index: u32) {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(&self.0, hole, u64::from(index) * SHELF, SHELF);
    }
}
