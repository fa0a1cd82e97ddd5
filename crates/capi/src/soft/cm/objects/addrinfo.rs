//! The results of name resolution. They live in `malloc`'s memory, because programs (libfabric among them)
//! add members of their own to a result, and free those with the rest.

use std::ptr::null_mut;

use libc::{sockaddr, socklen_t};

use softverbs_abi::*;
use softverbs_model::{Error, Result};

/// A list of results, which is freed when dropped.
pub struct AddrInfo(*mut rdma_addrinfo);

impl AddrInfo {
    /// # Safety
    /// `list` is null, or a list in `malloc`'s memory that nobody else will free.
    pub unsafe fn from_raw(list: *mut rdma_addrinfo) -> Self {
        Self(list)
    }

    pub fn into_raw(self) -> *mut rdma_addrinfo {
        std::mem::ManuallyDrop::new(self).0
    }

    /// Makes a list of one result, which is `hints` with copies of its two addresses.
    ///
    /// # Safety
    /// The addresses in `hints` are null, or as long as it says.
    pub unsafe fn copy_of(hints: &rdma_addrinfo) -> Result<Self> {
        let plain = rdma_addrinfo {
            ai_flags: hints.ai_flags,
            ai_family: hints.ai_family,
            ai_qp_type: hints.ai_qp_type,
            ai_port_space: hints.ai_port_space,
            ..Zero::ZERO
        };
        let copy = |address: *mut sockaddr, len: socklen_t| -> Result<_> {
            // SAFETY: the caller guarantees that the address is null or has this length.
            let copy = unsafe { duplicate(address, len as usize)? };
            Ok((copy, if copy.is_null() { 0 } else { len }))
        };
        // SAFETY: `plain` has the length given, and its copy is ours alone.
        unsafe {
            let list = Self(duplicate(&plain, size_of_val(&plain))?);
            let info = &mut *list.0;
            (info.ai_src_addr, info.ai_src_len) = copy(hints.ai_src_addr, hints.ai_src_len)?;
            (info.ai_dst_addr, info.ai_dst_len) = copy(hints.ai_dst_addr, hints.ai_dst_len)?;
            Ok(list)
        }
    }
}

impl Drop for AddrInfo {
    fn drop(&mut self) {
        // SAFETY: we own the list, and each of its pointers is null or from `malloc`.
        unsafe {
            while let Some(&info) = self.0.as_ref() {
                libc::free(info.ai_src_addr.cast());
                libc::free(info.ai_dst_addr.cast());
                libc::free(info.ai_src_canonname.cast());
                libc::free(info.ai_dst_canonname.cast());
                libc::free(info.ai_route);
                libc::free(info.ai_connect);
                libc::free(std::mem::replace(&mut self.0, info.ai_next).cast());
            }
        }
    }
}

/// Copies `len` bytes into `malloc`'s memory.
///
/// # Safety
/// `source` is null, or points to that many bytes.
unsafe fn duplicate<T>(source: *const T, len: usize) -> Result<*mut T> {
    if source.is_null() || len == 0 {
        return Ok(null_mut());
    }
    // SAFETY: the copy goes to a new allocation of the same length.
    unsafe {
        let copy = libc::malloc(len);
        if copy.is_null() {
            return Err(Error::Expected(libc::ENOMEM));
        }
        Ok(libc::memcpy(copy, source.cast(), len).cast())
    }
}
