//! `ibv_read_sysfs_file` and `ibv_get_sysfs_path`.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use crate::soft::entry::exported;
use crate::support::convention::{OrMinusOne, OrZero};
use softverbs_model::Error;

/// The first `limit` bytes of a file. It is opened through libc, and so through the hooks.
fn read(directory: &CStr, file: &CStr, limit: usize) -> io::Result<Vec<u8>> {
    let path = [directory.to_bytes(), file.to_bytes()].join(&b'/');
    let mut text = Vec::new();
    File::open(OsStr::from_bytes(&path))?
        .take(limit as u64)
        .read_to_end(&mut text)?;
    Ok(text)
}

exported!(
    fn ibv_get_sysfs_path() -> OrZero<*const c_char> {
        Ok(c"/sys".as_ptr())
    }

    /// Stores the file's text as a string, less its last newline, and returns the length.
    fn ibv_read_sysfs_file(
        directory: *const c_char,
        file: *const c_char,
        buffer: *mut c_char,
        size: usize,
    ) -> OrMinusOne<c_int> {
        if directory.is_null() || file.is_null() || buffer.is_null() {
            return Err(Error::Null("an argument"));
        }
        // SAFETY: the program passes strings, and they are not null.
        let (directory, file) = unsafe { (CStr::from_ptr(directory), CStr::from_ptr(file)) };
        let size = size.min(c_int::MAX as usize);
        // Programs probe for files that only some devices have.
        let text = read(directory, file, size)
            .map_err(|error| Error::Expected(error.raw_os_error().unwrap_or(libc::EIO)))?;
        let text = text.strip_suffix(b"\n").unwrap_or(&text);
        if text.len() == size {
            return Err(Error::Expected(libc::EOVERFLOW));
        }
        // SAFETY: the program's buffer holds `size` bytes, and the text is shorter.
        unsafe {
            ptr::copy_nonoverlapping(text.as_ptr(), buffer.cast(), text.len());
            buffer.add(text.len()).write(0);
        }
        Ok(text.len() as c_int)
    }
);
