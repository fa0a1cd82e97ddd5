//! A sparse file in memory that holds, for each target QP, the bytes of the send that it is receiving.

use rustix::fs::{FallocateFlags, MemfdFlags};
use softverbs_model::Result;
use softverbs_os::{Doing, Fd, check_file_size};

/// The room for each QP, which is the length of the longest message.
const AREA: u64 = 1 << 31;

#[derive(Debug)]
pub struct ReassemblyBuffer(pub Fd);

impl ReassemblyBuffer {
    pub fn create() -> Result<Self> {
        Fd::open(|| rustix::fs::memfd_create("softverbs-spool", MemfdFlags::CLOEXEC))
            .doing("create shared memory")
            .map(Self)
    }

    /// Stores `bytes` at `offset` of a QP's area. Returns whether all were stored.
    pub fn write(&self, index: u32, offset: usize, bytes: &[u8]) -> bool {
        let start = u64::from(index) * AREA + offset as u64;
        check_file_size(start + bytes.len() as u64).is_ok()
            && rustix::io::pwrite(&self.0, bytes, start) == Ok(bytes.len())
    }

    /// The first `len` bytes of a QP's area.
    pub fn read(&self, index: u32, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        let mut start = u64::from(index) * AREA;
        // One `pread` moves a little less than an area holds.
        for chunk in bytes.chunks_mut(1 << 30) {
            (rustix::io::pread(&self.0, &mut *chunk, start) == Ok(chunk.len())).then_some(())?;
            start += chunk.len() as u64;
        }
        Some(bytes)
    }

    /// Frees the memory of a QP's area.
    pub fn clear(&self, index: u32) {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(&self.0, hole, u64::from(index) * AREA, AREA);
    }
}
