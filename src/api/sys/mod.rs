//! The boundary to C: the function tables, and the ownership of C objects and of memory.

mod context;
mod library;
mod owned;
mod owner;
mod pages;

pub use context::Context;
pub use library::{Cm, Verbs, check_ptr, check_status};
pub use owned::Owned;
pub use owner::Owner;
pub use pages::Pages;

/// Converts a NUL-terminated character array, which may lack the NUL if it is full.
pub fn text(chars: &[std::ffi::c_char]) -> String {
    let bytes = chars.iter().map(|char| char.to_ne_bytes()[0]);
    String::from_utf8_lossy(&bytes.take_while(|byte| *byte != 0).collect::<Vec<_>>()).into_owned()
}
