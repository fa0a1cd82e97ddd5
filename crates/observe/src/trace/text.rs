//! Calls, requests and completions as text, in the style of strace. Constants have their C names without
//! the prefix.

use std::fmt::{self, Display, Formatter};
use std::io;

use softverbs_model::{CompletionFlags, CompletionOpcode, Qpn, Status};

use super::calls::{Call, Completed, EmptyPolls, Item, Work};
use super::record::{Cqe, Opcode, Wqe};

/// How many requests of one list are shown.
const REQUESTS: usize = 32;

/// A duration, which displays with three digits and a unit.
#[derive(Clone, Copy, Debug)]
pub struct Nanoseconds(pub u64);

impl Display for Nanoseconds {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (scale, unit) = match self.0 {
            ..1000 => return write!(f, "{} ns", self.0),
            1000..999_500 => (1e3, "µs"),
            999_500..999_500_000 => (1e6, "ms"),
            _ => (1e9, "s"),
        };
        let value = self.0 as f64 / scale;
        let decimals = usize::from(value < 9.995) + usize::from(value < 99.95);
        write!(f, "{value:.decimals$} {unit}")
    }
}

impl Display for Opcode {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "SEND",
            Self::SendWithImmediate => "SEND_WITH_IMM",
            Self::SendWithInvalidate => "SEND_WITH_INV",
            Self::Write => "RDMA_WRITE",
            Self::WriteWithImmediate => "RDMA_WRITE_WITH_IMM",
            Self::Read => "RDMA_READ",
            Self::CompareSwap => "ATOMIC_CMP_AND_SWP",
            Self::FetchAdd => "ATOMIC_FETCH_AND_ADD",
            Self::AtomicWrite => "ATOMIC_WRITE",
            Self::Flush => "FLUSH",
            Self::Bind => "BIND_MW",
            Self::LocalInvalidate => "LOCAL_INV",
            Self::Receive => "RECV",
        })
    }
}

/// A `wr_id` is usually either a small index or a pointer.
fn wr_id(id: u64) -> impl Display {
    fmt::from_fn(move |f| match id {
        ..1_000_000 => write!(f, "wr_id={id}"),
        _ => write!(f, "wr_id={id:#x}"),
    })
}

/// Such as `a=1, b=2`.
fn fields(all: &[(String, String)]) -> impl Display {
    fmt::from_fn(move |f| {
        for (at, (name, value)) in all.iter().enumerate() {
            write!(f, "{}{name}={value}", if at > 0 { ", " } else { "" })?;
        }
        Ok(())
    })
}

impl Display for Work {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let wqe = &self.wqe;
        write!(f, "{}, {}, length={}", wqe.opcode, wr_id(wqe.id), wqe.len)?;
        if wqe.sges > 1 {
            write!(f, ", num_sge={}", wqe.sges)?;
        }
        if wqe.sges > 0 && wqe.flags & Wqe::INLINE == 0 {
            write!(f, ", addr={:#x}, lkey={:#x}", wqe.address, wqe.lkey)?;
        }
        if wqe.opcode.is_one_sided() {
            write!(
                f,
                ", remote_addr={:#x}, rkey={:#x}",
                wqe.remote_address, wqe.rkey
            )?;
        }
        let [first, second] = wqe.operands;
        match wqe.opcode {
            Opcode::SendWithImmediate | Opcode::WriteWithImmediate => {
                write!(f, ", imm_data={:#x}", u32::from_be(wqe.immediate))?;
            }
            Opcode::SendWithInvalidate | Opcode::LocalInvalidate => {
                write!(f, ", invalidate_rkey={:#x}", wqe.immediate)?;
            }
            Opcode::CompareSwap => write!(f, ", compare_add={first:#x}, swap={second:#x}")?,
            Opcode::FetchAdd => write!(f, ", compare_add={first:#x}")?,
            Opcode::Bind => write!(f, ", rkey={:#x}, window={first:#x}+{second}", wqe.immediate)?,
            _ => {}
        }
        match (&self.ah, Qpn::new(wqe.destination)) {
            (Some(ah), qpn) => write!(f, ", ah={ah}, remote_qpn={qpn}")?,
            (None, srq) if srq.get() != 0 => write!(f, ", remote_srqn={srq}")?,
            (None, _) => {}
        }
        let names = ["FENCE", "SIGNALED", "SOLICITED", "INLINE"]
            .into_iter()
            .enumerate();
        let set = names.filter(|(bit, _)| wqe.flags >> bit & 1 == 1);
        for (at, (_, name)) in set.enumerate() {
            write!(f, "{}{name}", if at == 0 { ", " } else { "|" })?;
        }
        Ok(())
    }
}

impl Cqe {
    /// Such as `RETRY_EXC_ERR`.
    pub fn status_name(&self) -> String {
        match Status::try_from(u32::from(self.status)) {
            Ok(status) => status.to_string().replace("IBV_WC_", ""),
            Err(_) => format!("status {}", self.status),
        }
    }

    /// The opcode, which a completion with an error does not have.
    pub fn operation(&self) -> Option<CompletionOpcode> {
        let opcode = CompletionOpcode::try_from(u32::from(self.opcode));
        opcode.ok().filter(|_| self.status == 0)
    }
}

impl Display for Completed {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let cqe = &self.cqe;
        write!(f, "completion on {}: {}", self.qp, cqe.status_name())?;
        match (&self.work, cqe.operation()) {
            (_, Some(CompletionOpcode::ReceiveWrite)) => f.write_str(", RECV_RDMA_WITH_IMM")?,
            (Some(work), _) => write!(f, ", {}", work.wqe.opcode)?,
            (None, Some(operation)) => write!(f, ", {operation}")?,
            (None, None) => {}
        }
        write!(f, ", {}", wr_id(cqe.id))?;
        if cqe.operation().is_some_and(CompletionOpcode::is_receive) {
            write!(f, ", byte_len={}", cqe.len)?;
            let flags = CompletionFlags::from_bits_truncate(cqe.flags);
            if flags.contains(CompletionFlags::IMMEDIATE) {
                write!(f, ", imm_data={:#x}", u32::from_be(cqe.immediate))?;
            } else if flags.contains(CompletionFlags::INVALIDATED) {
                write!(f, ", invalidated_rkey={:#x}", cqe.immediate)?;
            }
            if flags.contains(CompletionFlags::GRH) {
                write!(f, ", src_qp={}", Qpn::new(cqe.source))?;
            }
        } else if cqe.status != 0 && cqe.vendor_error != 0 {
            write!(f, ", vendor_err={:#x}", cqe.vendor_error)?;
        }
        Ok(())
    }
}

impl Item {
    /// The line of a completion or an event. Other items are part of their call's line.
    pub fn line(&self) -> Option<String> {
        match self {
            Self::Completed(completed) => Some(completed.to_string()),
            Self::Event {
                name,
                object,
                fields: all,
            } => {
                let on = object.as_ref().map(|object| format!(" on {object}"));
                let colon = if all.is_empty() { "" } else { ": " };
                Some(format!(
                    "{name}{}{colon}{}",
                    on.unwrap_or_default(),
                    fields(all)
                ))
            }
            Self::Posted { .. } | Self::Refused(_) | Self::Moved { .. } => None,
        }
    }
}

impl Call {
    /// What stands between the parentheses.
    pub fn arguments(&self) -> impl Display {
        fmt::from_fn(|f| {
            // The object that the call acts on needs no parameter name.
            let (object, rest) = match (&self.objects[0], &self.arguments[..]) {
                (Some(object), []) => (Some(object), &[][..]),
                (Some(object), [first, rest @ ..]) if first.1 == object.to_string() => {
                    (Some(object), rest)
                }
                (_, all) => (None, all),
            };
            object.map_or(Ok(()), |object| object.fmt(f))?;
            let comma = if object.is_some() && !rest.is_empty() {
                ", "
            } else {
                ""
            };
            write!(f, "{comma}{}", fields(rest))?;
            let mut requests = self.items.iter().filter_map(|item| match item {
                Item::Posted { work, .. } => Some((work, "")),
                Item::Refused(work) => Some((work, " not posted")),
                _ => None,
            });
            for (work, remark) in requests.by_ref().take(REQUESTS) {
                write!(f, ", {{{work}}}{remark}")?;
            }
            match requests.count() {
                0 => Ok(()),
                more => write!(f, ", and {more} more"),
            }
        })
    }

    /// What the call has returned, and why if it has failed. It is `?` if the call never returned.
    pub fn result(&self) -> impl Display {
        fmt::from_fn(|f| {
            f.write_str(if self.end.is_some() { &self.value } else { "?" })?;
            if !self.results.is_empty() {
                write!(f, " {{{}}}", fields(&self.results))?;
            }
            if self.errno == 0 {
                return Ok(());
            }
            let error = io::Error::from_raw_os_error(self.errno).to_string();
            let error = error.split(" (os error").next().unwrap_or_default();
            match &self.cause {
                Some(cause) => write!(f, " ({error}: {cause})"),
                None => write!(f, " ({error})"),
            }
        })
    }

    pub fn duration(&self) -> Option<Nanoseconds> {
        Some(Nanoseconds(self.end?.saturating_sub(self.start)))
    }
}

impl Display for Call {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}({}) = {}",
            self.function,
            self.arguments(),
            self.result()
        )?;
        self.duration()
            .map_or(Ok(()), |time| write!(f, " <{time}>"))
    }
}

impl Display for EmptyPolls {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}({}) = empty", self.function, self.cqs)?;
        if self.count > 1 {
            write!(f, ", {} times", self.count)?;
        }
        write!(f, " <{}>", Nanoseconds(self.end.saturating_sub(self.start)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_has_three_digits_also_where_it_rounds_up() {
        let texts = [999, 1000, 9_996, 99_960, 999_600, 61_000_000_000]
            .map(|it| Nanoseconds(it).to_string());
        assert_eq!(
            texts,
            [
                "999 ns", "1.00 µs", "10.0 µs", "100 µs", "1.00 ms", "61.0 s"
            ]
        );
    }
}
