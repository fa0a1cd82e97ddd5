//! Reading what a program passes, and storing what it gets, with a check of each pointer and count.

use std::ffi::{c_char, c_int};

use softverbs_model::{Error, Quantity, Result};
use softverbs_os::span::Span;

/// The value that an argument points to. A null pointer is an error.
///
/// # Safety
/// `pointer` is null or valid for `'a`.
#[inline]
pub unsafe fn argument<'a, T>(pointer: *const T, name: &'static str) -> Result<&'a T> {
    // SAFETY: the caller guarantees that `pointer` is null or valid for `'a`.
    unsafe { pointer.as_ref() }.ok_or(Error::Null(name))
}

/// Stores a result.
///
/// # Safety
/// `pointer` is null or can be written.
pub unsafe fn store_result<T>(pointer: *mut T, name: &'static str, value: T) -> Result<()> {
    // SAFETY: the caller guarantees that `pointer` is null, or has room for a `T`.
    unsafe { store_result_sized(pointer, size_of::<T>(), name, value) }
}

/// Stores a result in a structure of `size` bytes, which may be an older or a newer version of `T`.
///
/// # Safety
/// `pointer` is null, or `size` bytes can be written there.
pub unsafe fn store_result_sized<T>(
    pointer: *mut T,
    size: usize,
    name: &'static str,
    value: T,
) -> Result<()> {
    if pointer.is_null() {
        return Err(Error::Null(name));
    }
    // SAFETY: the caller guarantees `size` bytes at `pointer`, and no more is read than `value` has.
    unsafe {
        pointer.cast::<u8>().write_bytes(0, size);
        pointer
            .cast::<u8>()
            .copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// An array argument of at most `most` elements.
///
/// # Safety
/// `pointer` is null, or valid for `count` elements during `'a` if that is from 1 to `most`.
#[inline]
pub unsafe fn array<'a, T>(
    pointer: *const T,
    count: impl Into<i64>,
    most: u32,
    name: impl Into<Quantity>,
) -> Result<&'a [T]> {
    let count = count.into();
    Error::check_range(name, count, 0, most)?;
    match count {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(Error::Null("the list")),
        // SAFETY: the pointer is not null and the count is in range, so the caller guarantees the elements.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer, count as usize) }),
    }
}

/// A count that C gives as an `int`.
pub fn unsigned(value: c_int, name: &'static str) -> Result<u32> {
    Error::check_range(name, value, 0, c_int::MAX as u32).map(|()| value as u32)
}

/// Refuses the bits of an extension mask that are not `known`.
pub fn check_mask(mask: impl Into<u64>, known: impl Into<u64>, what: &'static str) -> Result<()> {
    if mask.into() & !known.into() == 0 {
        Ok(())
    } else {
        Err(Error::Unsupported(what))
    }
}

/// Fills a C string, cutting `text` if need be.
pub fn c_string<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|at| {
        text.as_bytes()
            .get(at)
            .filter(|_| at + 1 < N)
            .map_or(0, |byte| *byte as c_char)
    })
}

/// A list that ends with a null pointer, and that `free` frees.
pub fn null_terminated_list<T>(items: &[*mut T]) -> Result<*mut *mut T> {
    // SAFETY: the block has room for the items and one more, and is filled only if it was given.
    unsafe {
        let list = libc::calloc(items.len() + 1, size_of::<*mut T>()).cast::<*mut T>();
        if list.is_null() {
            return Err(Error::Expected(libc::ENOMEM));
        }
        list.copy_from_nonoverlapping(items.as_ptr(), items.len());
        Ok(list)
    }
}

/// The bytes of inline data.
///
/// # Safety
/// Unless `address` is 0, `len` bytes can be read there during `'a`.
#[inline]
pub unsafe fn inline_data<'a>(address: u64, len: u32) -> Result<Span<'a, false>> {
    if address == 0 && len > 0 {
        return Err(Error::Null("the inline data"));
    }
    // SAFETY: the address is not 0, so the caller guarantees the bytes.
    Ok(unsafe { Span::new(address, len) })
}
