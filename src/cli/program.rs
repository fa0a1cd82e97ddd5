//! The program that is to run, and whether the loader will preload our libraries into it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, iter};

use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{NativeEndian, ReadCache};
use rustix::fs::{Access, Mode, StatVfsMountFlags};
use rustix::process::{getgid, getuid};

/// The kernel follows this many `#!` lines, and reads this much of each.
const INTERPRETERS: usize = 4;
const LONGEST_LINE: u64 = 256;

const OUR_MACHINE: u16 = match cfg!(target_arch = "aarch64") {
    true => elf::EM_AARCH64,
    false => elf::EM_X86_64,
};

/// Why a program gets no device. The program still runs, since it may only start others.
#[derive(Debug, thiserror::Error)]
#[error("{file:?} {obstacle}, so softverbs cannot be preloaded into it; {}", obstacle.help())]
pub struct Unserved {
    file: PathBuf,
    obstacle: Obstacle,
}

#[derive(Debug, thiserror::Error)]
enum Obstacle {
    #[error("is statically linked")]
    Static,
    #[error("is setuid")]
    Setuid,
    #[error("is setgid")]
    Setgid,
    #[error("has file capabilities")]
    Capabilities,
    #[error("is built for another architecture than {}", env::consts::ARCH)]
    Architecture,
    #[error("is built for another C library than glibc (its loader is {0:?})")]
    Libc(PathBuf),
}

impl Obstacle {
    fn help(&self) -> &'static str {
        match self {
            Self::Static => "only the dynamically linked programs that it starts get the device",
            Self::Setuid | Self::Setgid | Self::Capabilities => {
                "run a plain copy of it, or have it start softverbs, as in `sudo softverbs run`"
            }
            Self::Architecture => "use a softverbs that is built for the same one",
            Self::Libc(_) => "build it on a system with glibc",
        }
    }
}

/// Inspects the file that `exec` would load. If it cannot be found or read, `exec` reports the error.
pub fn unserved(program: &OsStr) -> Option<Unserved> {
    let files = iter::successors(find(program), |file| interpreter(file));
    let file = files.take(1 + INTERPRETERS).last()?;
    let obstacle = privilege(&file).or_else(|| format(&file))?;
    Some(Unserved { file, obstacle })
}

fn find(program: &OsStr) -> Option<PathBuf> {
    let path = match program.as_bytes().contains(&b'/') {
        true => OsString::new(),
        false => env::var_os("PATH").unwrap_or("/bin:/usr/bin".into()),
    };
    let mut files = env::split_paths(&path).map(|directory| directory.join(program));
    files.find(|file| is_program(file))
}

/// Only a regular file counts. Opening anything else, such as a pipe, could block.
fn is_program(file: &Path) -> bool {
    file.is_file() && rustix::fs::access(file, Access::EXEC_OK).is_ok()
}

/// The program that a script names in its first line.
fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    let mut file = File::open(script).ok()?.take(LONGEST_LINE);
    file.read_to_end(&mut start).ok()?;
    let line = start
        .strip_prefix(b"#!")?
        .split(|byte| *byte == b'\n')
        .next()?;
    let name = line
        .trim_ascii_start()
        .split(|byte| b" \t".contains(byte))
        .next()?;
    Some(OsStr::from_bytes(name).into()).filter(|file: &PathBuf| is_program(file))
}

/// The loader ignores `LD_PRELOAD` in a program that gains privileges as it starts.
fn privilege(file: &Path) -> Option<Obstacle> {
    let metadata = fs::metadata(file).ok()?;
    let mount = rustix::fs::statvfs(file).ok()?.f_flag;
    if mount.contains(StatVfsMountFlags::NOSUID) {
        return None;
    }
    let capabilities = || rustix::fs::getxattr(file, "security.capability", &mut [0_u8; 0]);
    let has_capabilities = !getuid().is_root() && capabilities().is_ok();
    changed_id(&metadata).or(has_capabilities.then_some(Obstacle::Capabilities))
}

fn changed_id(metadata: &Metadata) -> Option<Obstacle> {
    let mode = Mode::from_raw_mode(metadata.mode());
    if rustix::thread::no_new_privs().unwrap_or(false) {
        None
    } else if mode.contains(Mode::SUID) && metadata.uid() != getuid().as_raw() {
        Some(Obstacle::Setuid)
    } else if mode.contains(Mode::SGID | Mode::XGRP) && metadata.gid() != getgid().as_raw() {
        Some(Obstacle::Setgid)
    } else {
        None
    }
}

fn format(file: &Path) -> Option<Obstacle> {
    let data = &ReadCache::new(File::open(file).ok()?);
    let header: &FileHeader64<NativeEndian> = object::ReadRef::read_at(data, 0).ok()?;
    if header.e_ident.magic != elf::ELFMAG {
        return None;
    }
    if !header.is_class_64() || header.e_machine(NativeEndian) != OUR_MACHINE {
        return Some(Obstacle::Architecture);
    }
    let mut is_library = false;
    for segment in header.program_headers(NativeEndian, data).ok()? {
        if let Some(loader) = segment.interpreter(NativeEndian, data).ok()? {
            let loader = Path::new(OsStr::from_bytes(loader));
            let name = loader.file_name().unwrap_or_default().to_string_lossy();
            let is_foreign = ["ld-musl", "ld64-uClibc", "ld-uClibc", "linker64"]
                .iter()
                .any(|start| name.starts_with(start));
            return is_foreign.then(|| Obstacle::Libc(loader.into()));
        }
        let entries = segment
            .dynamic(NativeEndian, data)
            .ok()?
            .unwrap_or_default();
        is_library |= (entries.iter()).any(|entry| entry.tag(NativeEndian) == elf::DT_SONAME);
    }
    // ld.so can be run as a program. Like a static executable, it has no `PT_INTERP`.
    (!is_library).then_some(Obstacle::Static)
}
