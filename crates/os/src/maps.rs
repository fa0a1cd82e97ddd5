//! A process's memory mappings, from `/proc/PID/maps`. See proc(5).

use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::ProtFlags;

use super::thread_state::ThreadId;
use super::{Fd, read_file};

const PATH: &str = "/proc/thread-self/maps";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub is_readable: bool,
    pub is_writable: bool,
    pub is_executable: bool,
    pub is_shared: bool,
    /// The inode of the mapped file, or 0 for anonymous memory.
    pub inode: u64,
    /// The file offset of `range.start`.
    pub offset: u64,
    pub is_main_stack: bool,
}

/// All mappings of this process in address order, if `/proc` is mounted.
pub fn all() -> Option<Vec<Mapping>> {
    Some(parse(&read_file(PATH).ok()?))
}

/// The parts of `mappings` that lie in `range`.
pub fn within(mappings: &[Mapping], range: Range<u64>) -> impl Iterator<Item = Mapping> {
    let first = mappings.partition_point(|mapping| mapping.range.end <= range.start);
    mappings[first..].iter().map_while(move |mapping| {
        let part = mapping.range.start.max(range.start)..mapping.range.end.min(range.end);
        (!part.is_empty()).then(|| Mapping {
            offset: mapping
                .offset
                .wrapping_add(part.start - mapping.range.start),
            range: part,
            ..*mapping
        })
    })
}

/// The parts of this process's mappings that lie in `range`. From Linux 6.11, the time does not depend
/// on the number of other mappings.
pub fn of(range: Range<u64>) -> Option<Vec<Mapping>> {
    let mappings = Fd::open_without_lock(|| open(PATH))
        .and_then(|file| MapsFile(file).query(&range))
        .ok()
        .or_else(all)?;
    Some(within(&mappings, range).collect())
}

/// The kernel's `struct procmap_query`.
#[derive(Default)]
#[repr(C)]
struct ProcmapQuery {
    size: u64,
    query_flags: u64,
    address: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    name_size: u32,
    build_id_size: u32,
    name: u64,
    build_id: u64,
}

/// An open `maps` file. From Linux 6.11 the `PROCMAP_QUERY` ioctl finds a single mapping in it. On
/// older kernels the whole text has to be read.
#[derive(Debug)]
pub struct MapsFile(Fd);

fn open(path: &str) -> Result<OwnedFd, Errno> {
    rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty())
}

impl MapsFile {
    pub fn open() -> Result<Self, Errno> {
        Fd::open(|| open(PATH)).map(Self)
    }

    /// The file of another process, if this one is allowed to open it.
    pub fn of_thread(thread: ThreadId) -> Option<Self> {
        let path = thread.path("maps")?;
        Fd::open_low(|| open(&path)).map(Self).ok()
    }

    /// A file that another process has opened and sent.
    pub fn of_peer(file: Fd) -> Self {
        Self(file)
    }

    pub fn file(&self) -> &Fd {
        &self.0
    }

    /// The parts of its process's mappings that lie in `range`.
    pub fn within(&self, range: Range<u64>) -> Option<Vec<Mapping>> {
        let mappings = self.query(&range).or_else(|_| self.read()).ok()?;
        Some(within(&mappings, range).collect())
    }

    /// Reads all mappings. It uses `pread`, because other processes share the file's offset.
    fn read(&self) -> Result<Vec<Mapping>, Errno> {
        let mut text = Vec::new();
        loop {
            text.reserve(64 << 10);
            let offset = text.len() as u64;
            if rustix::io::pread(&self.0, rustix::buffer::spare_capacity(&mut text), offset)? == 0 {
                return Ok(parse(&text));
            }
        }
    }

    /// The mappings from the start of `range` to the first that reaches its end.
    fn query(&self, range: &Range<u64>) -> Result<Vec<Mapping>, Errno> {
        let (mut mappings, mut address) = (Vec::new(), range.start);
        while address < range.end {
            let mapping = match self.find(address, &mut [0; 256]) {
                Err(Errno::NOENT) => break,
                found => found?,
            };
            address = mapping.range.end;
            mappings.push(mapping);
        }
        Ok(mappings)
    }

    /// The mapping at `address`, or else the next one. `name` is a buffer for the mapping's name. If it
    /// is empty, `is_main_stack` is always false.
    pub fn find(&self, address: u64, name: &mut [u8]) -> Result<Mapping, Errno> {
        const PROCMAP_QUERY: Opcode = opcode::read_write::<ProcmapQuery>(b'f', 17);
        const COVERING_OR_NEXT: u64 = 0x10;
        let mut query = ProcmapQuery {
            size: size_of::<ProcmapQuery>() as u64,
            query_flags: COVERING_OR_NEXT,
            address,
            name_size: name.len() as u32,
            name: match name {
                [] => 0,
                _ => name.as_mut_ptr().expose_provenance() as u64,
            },
            ..ProcmapQuery::default()
        };
        // SAFETY: `query` is the structure that this ioctl takes, and has the true size of the name
        // buffer.
        unsafe { ioctl(&self.0, Updater::<PROCMAP_QUERY, _>::new(&mut query)) }?;
        Ok(Mapping {
            range: query.start..query.end,
            is_readable: query.flags & 1 != 0,
            is_writable: query.flags & 2 != 0,
            is_executable: query.flags & 4 != 0,
            is_shared: query.flags & 8 != 0,
            inode: query.inode,
            offset: query.offset,
            is_main_stack: name.get(..query.name_size as usize) == Some(b"[stack]\0"),
        })
    }
}

fn parse(list: &[u8]) -> Vec<Mapping> {
    String::from_utf8_lossy(list)
        .lines()
        .filter_map(Mapping::parse)
        .collect()
}

/// The pages of `runs` that are in memory or in swap, in order and merged. See `/proc/PID/pagemap` in
/// proc(5).
pub fn populated(runs: &[Range<u64>]) -> Option<Vec<Range<u64>>> {
    const PRESENT_OR_SWAPPED: u64 = 3 << 62;
    const BATCH: u64 = 4096;
    let mut found = Vec::<Range<u64>>::new();
    if runs.is_empty() {
        return Some(found);
    }
    let file = Fd::open_without_lock(|| open("/proc/thread-self/pagemap")).ok()?;
    let (page, mut buffer) = (
        rustix::param::page_size() as u64,
        vec![0; 8 * BATCH as usize],
    );
    for run in runs {
        for first in (run.start / page..run.end / page).step_by(BATCH as usize) {
            let entries = &mut buffer[..8 * BATCH.min(run.end / page - first) as usize];
            (rustix::io::pread(&file, &mut *entries, 8 * first) == Ok(entries.len()))
                .then_some(())?;
            for (number, entry) in (first..).zip(entries.as_chunks::<8>().0) {
                match found.last_mut() {
                    _ if u64::from_ne_bytes(*entry) & PRESENT_OR_SWAPPED == 0 => {}
                    Some(last) if last.end == number * page => last.end += page,
                    _ => found.push(number * page..(number + 1) * page),
                }
            }
        }
    }
    Some(found)
}

impl Mapping {
    /// A private anonymous mapping that can be read and written.
    pub fn plain(range: Range<u64>) -> Self {
        Self {
            range,
            is_readable: true,
            is_writable: true,
            is_executable: false,
            is_shared: false,
            inode: 0,
            offset: 0,
            is_main_stack: false,
        }
    }

    pub fn protection(&self) -> ProtFlags {
        let mut flags = ProtFlags::empty();
        flags.set(ProtFlags::READ, self.is_readable);
        flags.set(ProtFlags::WRITE, self.is_writable);
        flags.set(ProtFlags::EXEC, self.is_executable);
        flags
    }

    fn parse(line: &str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let permissions = fields.next()?;
        Some(Self {
            range: hex(start)?..hex(end)?,
            is_readable: permissions.contains('r'),
            is_writable: permissions.contains('w'),
            is_executable: permissions.contains('x'),
            is_shared: permissions.contains('s'),
            offset: hex(fields.next()?)?,
            inode: fields.nth(1)?.parse().ok()?,
            is_main_stack: fields.next() == Some("[stack]"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asking_for_a_range_gives_what_the_list_has() {
        static CONSTANT: u8 = 1;
        let stack = 0u8;
        let code = of as *const u8;
        for address in [
            &raw const CONSTANT,
            &raw const stack,
            code,
            std::ptr::null(),
        ] {
            let range = address as u64..address as u64 + 1;
            let listed: Vec<_> = within(&all().unwrap(), range.clone()).collect();
            assert_eq!(listed.is_empty(), address.is_null());
            assert_eq!(of(range), Some(listed));
        }
    }

    #[test]
    fn a_part_of_a_file_mapping_has_its_own_offset() {
        let lines = [
            "1000-4000 rw-s 00010000 00:01 77      /memfd:a b (deleted)",
            "9000-a000 rw-p 00000000 00:00 0       [stack]",
        ];
        let mappings = lines.map(|line| Mapping::parse(line).unwrap());
        let parts: Vec<_> = within(&mappings, 0x2000..0x9000).collect();
        let [part] = &parts[..] else {
            panic!("{parts:?}")
        };
        assert_eq!(
            (&part.range, part.offset, part.inode),
            (&(0x2000..0x4000), 0x11000, 77)
        );
        assert!(part.is_shared && !part.is_main_stack && mappings[1].is_main_stack);
    }
}
