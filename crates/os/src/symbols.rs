//! Function names and source lines for this process's code addresses.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use addr2line::gimli::{self, EndianSlice, NativeEndian};
use object::{CompressionFormat, Object, ObjectSection, ObjectSegment, ObjectSymbol};
use rustix::mm::{MapFlags, ProtFlags};
use serde::{Deserialize, Serialize};

/// One frame of a stack trace. It may stand for a call that the compiler has inlined.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct StackFrame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub module: String,
    /// The address in the module, as `addr2line` takes it.
    pub offset: u64,
}

/// A loaded executable or library.
pub(super) struct Module {
    /// The path is empty for the executable.
    path: PathBuf,
    /// The difference between its addresses in memory and those in the file.
    bias: usize,
    pub addresses: Range<usize>,
}

impl Module {
    pub(super) fn at(address: usize) -> Option<Self> {
        extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, query: *mut c_void) -> c_int {
            // SAFETY: the loader describes a module with its name and headers, and passes on `query`.
            let (info, name, headers, (address, found)) = unsafe {
                (
                    &*info,
                    CStr::from_ptr((*info).dlpi_name),
                    std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()),
                    &mut *query.cast::<(usize, Option<Module>)>(),
                )
            };
            let bias = info.dlpi_addr as usize;
            let loaded = headers
                .iter()
                .filter(|header| header.p_type == libc::PT_LOAD);
            let segments = loaded.map(|header| {
                let start = bias.wrapping_add(header.p_vaddr as usize);
                start..start + header.p_memsz as usize
            });
            let whole = segments.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            *found = whole
                .filter(|whole| whole.contains(address))
                .map(|addresses| Module {
                    path: OsStr::from_bytes(name.to_bytes()).into(),
                    bias,
                    addresses,
                });
            found.is_some().into()
        }
        let mut query = (address, None);
        // SAFETY: `visit` casts its argument to this pair, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut query).cast()) };
        query.1
    }
}

/// A symbolizer, which reads each module's debug information once, when it is first needed.
#[derive(Default)]
pub struct Symbols(HashMap<PathBuf, DebugInfo>);

#[derive(Default)]
struct DebugInfo {
    /// The module's separate debug file, if that is installed, and then the module itself.
    files: Vec<object::File<'static>>,
    lines: Option<addr2line::Context<EndianSlice<'static, NativeEndian>>>,
}

impl Symbols {
    /// The frames for one return address, innermost first. There are several if calls were inlined.
    pub fn frames(&mut self, return_address: usize) -> Vec<StackFrame> {
        let address = return_address - 1;
        let Some(module) = Module::at(address) else {
            return vec![StackFrame {
                offset: address as u64,
                ..StackFrame::default()
            }];
        };
        let (mut name, mut path) = (module.path.clone(), module.path);
        if path.as_os_str().is_empty() {
            path = "/proc/self/exe".into();
            name = fs::read_link(&path).unwrap_or_default();
        }
        let info = self.debug_info(path);
        info.frames(&name, address.wrapping_sub(module.bias) as u64)
    }

    /// The calls that the return addresses of another process stand for, innermost first.
    pub fn frames_of_process(&mut self, pid: u32, return_addresses: &[u64]) -> Vec<StackFrame> {
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        let frames = return_addresses.iter().filter_map(|return_address| {
            let (name, in_file) = file_at(&maps, return_address.wrapping_sub(1))?;
            let info = self.debug_info(format!("/proc/{pid}/root{name}").into());
            Some(info.frames(name.as_ref(), info.address_of(in_file)?))
        });
        frames.flatten().collect()
    }

    fn debug_info(&mut self, path: PathBuf) -> &DebugInfo {
        self.0
            .entry(path)
            .or_insert_with_key(|path| DebugInfo::read(path))
    }
}

/// The file that is mapped at `address`, and the offset in it, from the text of a `maps` file.
fn file_at(maps: &str, address: u64) -> Option<(&str, u64)> {
    let number = |text| u64::from_str_radix(text, 16).ok();
    maps.lines().find_map(|line| {
        let mut columns = line.split(' ');
        let (start, end) = columns.next()?.split_once('-')?;
        let (range, offset) = (number(start)?..number(end)?, number(columns.nth(1)?)?);
        let path = &line[line.find('/')?..];
        range
            .contains(&address)
            .then(|| (path, address - range.start + offset))
    })
}

impl DebugInfo {
    fn read(path: &Path) -> Self {
        let Some(module) = open(path) else {
            return Self::default();
        };
        // libc's debug file is large, and its source lines are of no interest.
        let is_libc = path
            .file_name()
            .is_some_and(|name| name.as_bytes().starts_with(b"libc.so"));
        let separate = module
            .build_id()
            .ok()
            .flatten()
            .filter(|_| !is_libc)
            .and_then(|id| {
                let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
                let (folder, name) = hex.split_at_checked(2)?;
                open(format!("/usr/lib/debug/.build-id/{folder}/{name}.debug").as_ref())
            });
        let files: Vec<_> = separate.into_iter().chain([module]).collect();
        let dwarf = gimli::Dwarf::load(|id| {
            let bytes = section(&files[0], id.name()).unwrap_or_default();
            Ok::<_, gimli::Error>(EndianSlice::new(bytes, NativeEndian))
        });
        let lines = dwarf.and_then(addr2line::Context::from_dwarf).ok();
        Self { files, lines }
    }

    /// The address in the module of the byte at this offset in its file.
    fn address_of(&self, in_file: u64) -> Option<u64> {
        self.files.last()?.segments().find_map(|segment| {
            let (start, len) = segment.file_range();
            let offset = in_file.checked_sub(start).filter(|offset| *offset < len)?;
            Some(segment.address() + offset)
        })
    }

    /// The calls at an address in the module, innermost first.
    fn frames(&self, module: &Path, offset: u64) -> Vec<StackFrame> {
        let bare = StackFrame {
            module: module.display().to_string(),
            offset,
            ..StackFrame::default()
        };
        let mut frames = self.inlined(&bare).unwrap_or_default();
        if frames.is_empty() {
            frames.push(bare);
        }
        if let Some(outermost) = frames.last_mut().filter(|frame| frame.function.is_none()) {
            outermost.function = self.symbol(outermost.offset).map(demangle);
        }
        frames
    }

    fn inlined(&self, bare: &StackFrame) -> Option<Vec<StackFrame>> {
        let mut found = self
            .lines
            .as_ref()?
            .find_frames(bare.offset)
            .skip_all_loads()
            .ok()?;
        let frames = std::iter::from_fn(|| found.next().ok()?).map(|frame| StackFrame {
            function: frame
                .function
                .and_then(|name| Some(demangle(&name.raw_name().ok()?))),
            file: frame
                .location
                .as_ref()
                .and_then(|at| at.file)
                .map(String::from),
            line: frame.location.as_ref().and_then(|at| at.line),
            ..bare.clone()
        });
        Some(frames.collect())
    }

    fn symbol(&self, offset: u64) -> Option<&'static str> {
        let files = self.files.iter();
        let mut symbols = files.flat_map(|file| file.symbols().chain(file.dynamic_symbols()));
        let found = symbols.find(|symbol| offset.wrapping_sub(symbol.address()) < symbol.size());
        found?.name().ok()
    }
}

/// Maps an object file, and never unmaps it.
fn open(path: &Path) -> Option<object::File<'static>> {
    let file = File::open(path).ok()?;
    let len = file.metadata().ok()?.len() as usize;
    // SAFETY: the mapping is new and is never removed. Like the loader, we trust that a module in
    // use is not written to.
    let bytes = unsafe {
        let start = rustix::mm::mmap(
            null_mut(),
            len,
            ProtFlags::READ,
            MapFlags::PRIVATE,
            &file,
            0,
        );
        std::slice::from_raw_parts(start.ok()?.cast::<u8>(), len)
    };
    object::File::parse(bytes).ok()
}

fn section(file: &object::File<'static>, name: &str) -> Option<&'static [u8]> {
    let stored = file.section_by_name(name)?.compressed_data().ok()?;
    match stored.format {
        CompressionFormat::None => Some(stored.data),
        CompressionFormat::Zlib => Some(
            miniz_oxide::inflate::decompress_to_vec_zlib(stored.data)
                .ok()?
                .leak(),
        ),
        _ => None,
    }
}

/// The readable form of a Rust or C++ symbol. Any other name is returned as it is.
pub fn demangle(name: &str) -> String {
    // The C++ grammar also reads bare types, and would turn a C function `f` into `float`.
    match name.starts_with("_Z") || name.starts_with("_R") {
        true => addr2line::demangle_auto(name.into(), None).into_owned(),
        false => name.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rust_and_cpp_symbols_are_demangled() {
        for (symbol, name) in [
            ("_ZN4Pool4growEi", "Pool::grow(int)"),
            ("_ZN4core3mem4drop17h0123456789abcdefE", "core::mem::drop"),
            ("f", "f"),
            ("_Zebra", "_Zebra"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }
}
