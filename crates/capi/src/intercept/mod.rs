//! What stands between a program's call and its body: the entry macros, and injected call faults.

pub mod entry;
pub mod faults;
