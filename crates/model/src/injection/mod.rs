//! Faults that a user asks for, as plain data: what happens ([`FaultEffect`]), and to whom and when
//! ([`Selection`]). docs/faults.md has the grammar.

mod calls;
mod parse;
pub mod remote_error;
mod selection;
#[cfg(test)]
mod tests;
mod values;

use std::fmt;
use std::time::Duration;

pub use calls::FaultableCall;
pub use parse::{BadSpec, Injections};
pub use selection::{FaultSchedule, PeerChoice, QpChoice, Selection};

use super::settings::LinkChoice;
use super::{CompletionOpcode, LinkLayer, Profile, QpType, Settings, Status};

/// One fault, as a spec describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Injection {
    pub effect: FaultEffect,
    pub selection: Selection,
    /// The spec without its spaces. It names the fault in messages and between processes.
    text: String,
}

/// What goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultEffect {
    Call {
        call: FaultableCall,
        errno: i32,
    },
    /// A request of a send queue ends with this status.
    Request {
        kind: RequestKind,
        status: Status,
    },
    /// A receive that a message lands in ends with this status.
    Receive(Status),
    Drop,
    Duplicate,
    Reorder,
    Corrupt,
    /// A packet is held back, and later ones pass it.
    Delay(Duration),
    Latency(Duration),
    /// In bits a second.
    Bandwidth(u64),
    /// For so long, or until it is brought up.
    PortDown(Option<Duration>),
    PortUp,
    Fatal,
    /// With this reason.
    Reject(u16),
    Timeout,
    Disconnect,
}

/// Which requests of a send queue are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    Any,
    Send,
    Write,
    Read,
    Atomic,
    Flush,
    Bind,
    Invalidate,
}

impl RequestKind {
    pub fn of(opcode: CompletionOpcode) -> Self {
        use CompletionOpcode as Opcode;
        match opcode {
            Opcode::Send | Opcode::Receive => Self::Send,
            Opcode::Write | Opcode::AtomicWrite | Opcode::ReceiveWrite => Self::Write,
            Opcode::Read => Self::Read,
            Opcode::CompareSwap | Opcode::FetchAdd => Self::Atomic,
            Opcode::Flush => Self::Flush,
            Opcode::Bind => Self::Bind,
            Opcode::LocalInvalidate => Self::Invalidate,
        }
    }

    /// Whether the request stays within the requester's adapter.
    pub fn is_local(self) -> bool {
        matches!(self, Self::Bind | Self::Invalidate)
    }

    fn exists_in(self, profile: &Profile) -> bool {
        match self {
            Self::Any | Self::Send | Self::Write | Self::Read => true,
            Self::Atomic => profile.features.atomics,
            Self::Flush => profile.features.flush,
            Self::Bind => profile.limits.max_mw > 0,
            Self::Invalidate => profile.features.invalidation,
        }
    }

    /// Whether an adapter can end such a request with `status`, on a QP of this type.
    pub fn can_end_with(self, status: Status, qp_type: QpType) -> bool {
        match status {
            Status::Success | Status::LocalAccess => false,
            Status::LocalQpOperation | Status::Flushed | Status::General => true,
            Status::WindowBind => self == Self::Any || self.is_local(),
            Status::LocalLength | Status::LocalProtection => !self.is_local(),
            Status::RnrRetryExceeded => {
                qp_type.is_reliable() && matches!(self, Self::Any | Self::Send | Self::Write)
            }
            Status::BadResponse
            | Status::RemoteInvalidRequest
            | Status::RemoteAccess
            | Status::RemoteOperation
            | Status::RetryExceeded => qp_type.is_reliable() && !self.is_local(),
        }
    }
}

impl FaultEffect {
    /// Whether it acts on packets, which shared memory has none of.
    pub fn needs_wire(self) -> bool {
        matches!(
            self,
            Self::Drop | Self::Duplicate | Self::Reorder | Self::Corrupt | Self::Delay(_)
        )
    }

    /// Whether it comes of itself, and is not the outcome of something that the program does.
    pub fn is_port_or_device_fault(self) -> bool {
        matches!(
            self,
            Self::PortDown(_) | Self::PortUp | Self::Fatal | Self::Disconnect
        )
    }
}

impl Injection {
    /// The longest spec, in bytes.
    pub const MAX_LEN: usize = 1024;
    /// How many faults of receives a device can have armed at a time.
    pub const MAX_RECEIVE_FAULTS: usize = 8;

    /// A number that is the same wherever this spec is read: the FNV-1a hash of its text.
    pub fn fingerprint(&self) -> u64 {
        let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        self.text.bytes().fold(0xcbf2_9ce4_8422_2325, mix)
    }

    /// Whether the seed makes a difference to it.
    pub fn is_random(&self) -> bool {
        self.selection.schedule.is_random() || self.effect == FaultEffect::Corrupt
    }

    /// Whether it is a mishap that the clock sets off, and not a request.
    pub fn is_timed(&self) -> bool {
        self.effect.is_port_or_device_fault() && !self.selection.is_counted
    }

    /// Refuses a fault that cannot fire on a device with these settings.
    pub fn check(&self, settings: &Settings) -> Result<(), BadSpec> {
        let profile = &settings.profile;
        let why = match (settings.link, profile.port.link_layer) {
            _ if matches!(self.effect, FaultEffect::Request { kind, .. } if !kind.exists_in(profile)) => {
                "the profile has no such operation"
            }
            _ if !self.effect.needs_wire() => return Ok(()),
            (LinkChoice::Shm, _) => "the link is shm, which has no packets; use --link udp",
            (_, LinkLayer::InfiniBand) => "an InfiniBand port sends no UDP packets",
            _ => return Ok(()),
        };
        Err(self.never_fires(why))
    }

    pub fn is_for_device(&self, name: &str) -> bool {
        (self.selection.device.as_ref()).is_none_or(|meant| meant == name)
    }

    /// Refuses a fault that is for none of the devices with these names.
    pub fn check_device(&self, names: &[&str]) -> Result<(), BadSpec> {
        match names.iter().any(|name| self.is_for_device(name)) {
            true => Ok(()),
            false => Err(self.never_fires(format_args!("device must be {}", names.join(" or ")))),
        }
    }

    pub fn too_many_receives(&self) -> BadSpec {
        let most = Self::MAX_RECEIVE_FAULTS;
        let why = format!("at most {most} faults with op=recv can be armed at a time");
        BadSpec::new(&self.text, why)
    }

    /// The refusal of this fault, because it can never fire.
    pub fn never_fires(&self, why: impl fmt::Display) -> BadSpec {
        BadSpec::new(&self.text, parse::never(why))
    }
}

impl Injections {
    /// Refuses faults that cannot fire, if devices with these settings and `names` start with them.
    pub fn check(&self, settings: &Settings, names: &[&str]) -> Result<(), BadSpec> {
        let those =
            |is_meant: fn(FaultEffect) -> bool| self.0.iter().filter(move |it| is_meant(it.effect));
        for fault in &self.0 {
            fault.check(settings).and(fault.check_device(names))?;
        }
        let goes_down = those(|effect| matches!(effect, FaultEffect::PortDown(_))).count() > 0;
        if let Some(fault) = those(|effect| effect == FaultEffect::PortUp).find(|_| !goes_down) {
            return Err(fault.never_fires("the port is up, and no fault takes it down"));
        }
        let mut receives = those(|effect| matches!(effect, FaultEffect::Receive(_)));
        (receives.nth(Injection::MAX_RECEIVE_FAULTS))
            .map_or(Ok(()), |it| Err(it.too_many_receives()))
    }
}

impl fmt::Display for Injection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
