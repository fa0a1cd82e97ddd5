//! What programs read outside the API: `/sys/class/infiniband*` and `/dev/infiniband`.
//!
//! The libc hooks redirect those paths into a tree of ordinary files, which is written at the first use.

mod read;
mod store;
mod tree;

use std::ffi::c_char;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use self::tree::SysfsTree;
use crate::soft::devices::devices;
use crate::soft::entry::exported;
use crate::support::convention::{OrNegative, Void};
use softverbs_device::meter::Scope;
use softverbs_model::{Error, Result};
use softverbs_os::runtime_dir;

pub use self::read::*;

/// Does `work` on the tree's root, in the first place where that succeeds.
fn with_tree<T>(work: impl Fn(&Path, PathBuf) -> io::Result<T>) -> Result<T> {
    let devices = devices()?;
    let (tree, scope) = (SysfsTree::of(devices), Scope::of(&devices[0].adapter));
    let mut result = Err(io::ErrorKind::NotFound.into());
    for directory in runtime_dir::places() {
        result = result.or_else(|_| {
            runtime_dir::make(&directory)?;
            work(&directory, store::root_of(&directory, &tree, scope)?)
        });
    }
    result.map_err(|error| Error::Os {
        doing: "write the device's sysfs files; set TMPDIR to a directory of your own",
        errno: error.raw_os_error().unwrap_or(libc::EIO),
    })
}

exported!(
    /// Stores the path of the tree, with no terminator, and returns its length.
    fn softverbs_internal_sysfs_root(buffer: *mut c_char, size: usize) -> OrNegative<isize> {
        let root = with_tree(|_, root| Ok(root))?;
        let root = root.as_os_str().as_bytes();
        if root.len() > size {
            return Err(Error::Expected(libc::ENAMETOOLONG));
        }
        // SAFETY: the hook's buffer holds `size` bytes.
        unsafe { std::ptr::copy_nonoverlapping(root.as_ptr(), buffer.cast(), root.len()) };
        Ok(root.len() as isize)
    }

    /// Rewrites the counter files, one of which is about to be opened.
    fn softverbs_internal_sysfs_count() -> Void {
        let devices = devices()?;
        with_tree(|directory, root| {
            devices.iter().try_for_each(|device| {
                Scope::of(&device.adapter).read(directory, |totals| {
                    store::overwrite(&root, &SysfsTree::of_counters(&device.adapter, totals))
                })?
            })
        })
    }
);
