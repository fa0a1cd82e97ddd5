//! This process's mappings, as `/proc` lists them.

use std::ops::Range;

use super::read_file;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub is_readable: bool,
    pub is_writable: bool,
    pub is_executable: bool,
    pub is_shared: bool,
    /// 0 if there is no file.
    pub inode: u64,
    /// Of `range.start`, in the file.
    pub offset: u64,
    pub is_main_stack: bool,
}

/// All of them, in order, if `/proc` is there.
pub fn all() -> Option<Vec<Mapping>> {
    let text = read_file("/proc/thread-self/maps").ok()?;
    let text = String::from_utf8_lossy(&text);
    Some(text.lines().filter_map(Mapping::parse).collect())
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

impl Mapping {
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
