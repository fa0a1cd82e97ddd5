//! The verbs rules as plain data and pure functions.
//!
//! Flags, states and statuses have the same numeric values as in `verbs.h`, so the C layer converts
//! them with a cast.

#![forbid(unsafe_code)]

/// Declares an enum with the verbs' numbers and names, and its conversion from a raw number.
macro_rules! numbered {
    ($(#[$meta:meta])* pub enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $number:literal => $text:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum $name {
            $($(#[$variant_meta])* $variant = $number,)*
        }

        impl TryFrom<u32> for $name {
            type Error = $crate::Error;

            #[inline]
            fn try_from(value: u32) -> Result<Self, $crate::Error> {
                match value {
                    $($number => Ok(Self::$variant),)*
                    _ => Err($crate::Error::Unknown { what: stringify!($name), value }),
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $text,)*
                })
            }
        }
    };
}

mod amounts;
mod completion;
mod completion_error;
mod error;
mod event;
pub mod grh;
mod ids;
pub mod injection;
mod limits;
mod message;
mod port;
pub mod profile;
mod qp;
mod random;
mod region;
mod request;
pub mod retry;
pub mod settings;
pub mod shake;
pub mod spelling;
pub mod text;
pub mod text_file;
pub mod timers;
pub mod trace;
pub mod transition;

pub use amounts::parse_bytes;
pub use completion::{Completion, CompletionFlags, CompletionOpcode, Status};
pub use completion_error::{CompletionError, DeliveryError, DropReason};
pub use error::{Error, MemoryProblem, Quantity, QueueKind, Result};
pub use event::EventKind;
pub use ids::{Gid, Key, Mtu, Psn, Qpn, QpnBlock};
pub use limits::{Limits, MAX_SGE, ReadDepths};
pub use message::MessageInfo;
pub use port::{AddressVector, GidType, GlobalRoute, Interface, LinkLayer, Port};
pub use profile::Profile;
pub use qp::{AttributeMask, Capacities, QpAttributes, QpState, QpType};
pub use random::{Rng, Seed};
pub use region::{Access, Backing, KeyError, KeyKind, KeyProblem, KeyUse, Region};
pub use request::{
    Atomic, Bind, Destination, ImmOrInv, Operation, RemoteAddress, SendFlags, SendRequest, Sge,
    UdDestination,
};
pub use settings::Settings;
