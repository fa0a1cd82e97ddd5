//! The back end that is our own device. It translates arguments and results, and leaves the rules to the
//! model and the device.
//!
//! Each module uses only those above it in this table.
//!
//! | module | its job |
//! |---|---|
//! | `objects` | What lies behind each pointer that a program holds, and the table of live objects. |
//! | `devices`, `device_checker` | The device list, and the checker of a Rust test's own device. |
//! | `faults`, `entry` | Injected call faults, and the macros that make a C function of a body. |
//! | `verbs` | The functions of libibverbs. |
//! | `cm` | The functions of librdmacm. |
//! | `sysfs`, `fault_api` | The device's files, and the functions of `softverbs.h`. |
//! | `exports` | The functions as programs call them, observed or not. |

pub mod cm;
pub mod device_checker;
pub mod devices;
mod entry;
pub mod exports;
pub mod fault_api;
mod faults;
mod objects;
pub mod sysfs;
pub mod verbs;
