//! Parsers for the values in a spec. Each error message completes "KEY is VALUE: ".

use std::net::IpAddr;
use std::time::Duration;

use super::{FaultSchedule, PeerChoice, QpChoice};
use crate::spelling::hint;
use crate::{Qpn, QpnBlock, Status};

type Result<T> = std::result::Result<T, String>;

/// The longest time, a year. Adding a few of these to an `Instant` cannot overflow.
const MAX_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

/// Looks `text` up in a list of keywords, ignoring case.
pub fn word<T: Copy>(text: &str, words: &[(&str, T)]) -> Result<T> {
    let found = words
        .iter()
        .find(|(word, _)| word.eq_ignore_ascii_case(text));
    found.map(|(_, meaning)| *meaning).ok_or_else(|| {
        let names: Vec<_> = words.iter().map(|(word, _)| *word).collect();
        let hint = hint(text, names.iter().copied());
        format!("it must be one of {}{hint}", names.join(", "))
    })
}

fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

pub fn count(text: &str) -> Result<u64> {
    let count = number(text.trim()).filter(|count| *count > 0);
    count.ok_or_else(|| "it must be a whole number from 1 up".into())
}

/// `3`, `3..5` or `3..`, with both ends included.
pub fn counts(text: &str) -> Result<(u64, u64)> {
    let range = match text.split_once("..") {
        None => count(text).map(|only| (only, only)),
        Some((first, "")) => count(first).map(|first| (first, u64::MAX)),
        Some((first, last)) => count(first).and_then(|first| Ok((first, count(last)?))),
    };
    let range = range.ok().filter(|(first, last)| first <= last);
    range.ok_or_else(|| "it must be a count from 1 up, or a range such as 3..5 or 3..".into())
}

/// Splits a non-negative number from the unit that follows it.
fn quantity(text: &str) -> Option<(f64, &str)> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let amount = text[..text.len() - unit.len()].parse().ok()?;
    Some((amount, unit.trim_start()))
}

pub fn probability(text: &str) -> Result<u64> {
    let share = match quantity(text) {
        Some((percent @ ..=100.0, "%")) => percent / 100.0,
        // A bare 1 is rejected, because it could mean either 100% or 1%.
        Some((share @ ..1.0, "")) => share,
        _ => return Err("it must be a percentage up to 100%, such as 5% or 0.1%".into()),
    };
    match (share * FaultSchedule::CERTAIN as f64).ceil() as u64 {
        0 => Err("the fault could never fire".into()),
        probability => Ok(probability),
    }
}

pub fn time(text: &str) -> Result<Duration> {
    let seconds = quantity(text).and_then(|(amount, unit)| match &*unit.to_lowercase() {
        "" if amount == 0.0 => Some(0.0),
        "ns" => Some(amount / 1e9),
        "us" | "µs" | "μs" => Some(amount / 1e6),
        "ms" => Some(amount / 1e3),
        "s" => Some(amount),
        "min" => Some(amount * 60.0),
        _ => None,
    });
    let seconds = seconds.ok_or("it must be a time in ns, us, ms, s or min, such as 10ms")?;
    let time = Duration::try_from_secs_f64(seconds).ok();
    (time.filter(|time| *time <= MAX_TIME)).ok_or_else(|| "it must be at most a year".into())
}

pub fn nonzero_time(text: &str) -> Result<Duration> {
    let time = Some(time(text)?).filter(|time| !time.is_zero());
    time.ok_or_else(|| "the fault could never fire".into())
}

/// Parses a rate into bits per second. The case of the B distinguishes `MB/s` from `Mb/s`.
pub fn rate(text: &str) -> Result<u64> {
    let bits = quantity(text).and_then(|(amount, unit)| {
        let (scale, unit) = match unit.split_at_checked(1)? {
            ("k" | "K", rest) => (1e3, rest),
            ("m" | "M", rest) => (1e6, rest),
            ("g" | "G", rest) => (1e9, rest),
            _ => (1.0, unit),
        };
        match unit {
            "bit" | "bit/s" | "b/s" | "bps" => Some(amount * scale),
            "B/s" => Some(amount * scale * 8.0),
            _ => None,
        }
    });
    match bits {
        Some(bits @ 1000.0..) => Ok(bits as u64),
        Some(_) => Err("it must be at least 1kbit/s".into()),
        None => Err("it must be a rate such as 10Gbit/s or 100MB/s".into()),
    }
}

pub fn errno(text: &str) -> Result<i32> {
    macro_rules! named {
        ($($name:ident)*) => { [$((stringify!($name), libc::$name)),*] };
    }
    const NAMES: &[(&str, i32)] = &named!(
        EPERM ENOENT ESRCH EINTR EIO ENXIO E2BIG EBADF EAGAIN EWOULDBLOCK ENOMEM EACCES EFAULT EBUSY
        EEXIST ENODEV EINVAL ENFILE EMFILE ENOSPC EPIPE ERANGE ENOSYS ENODATA ENOLINK EPROTO
        EOVERFLOW EMSGSIZE EPROTONOSUPPORT EOPNOTSUPP ENOTSUP EAFNOSUPPORT EADDRINUSE EADDRNOTAVAIL
        ENETDOWN ENETUNREACH ENETRESET ECONNABORTED ECONNRESET ENOBUFS EISCONN ENOTCONN ETIMEDOUT
        ECONNREFUSED EHOSTDOWN EHOSTUNREACH EALREADY EINPROGRESS EREMOTEIO EDQUOT ECANCELED
    );
    match number(text) {
        Some(errno @ 1..4096) => Ok(errno as i32),
        _ => word(text, NAMES).map_err(|_| {
            let hint = hint(text, NAMES.iter().map(|(name, _)| *name));
            format!("it must be a name such as ENOMEM, or a number from 1 to 4095{hint}")
        }),
    }
}

/// The name of a status without `IBV_WC_`.
fn short_name(status: Status) -> String {
    status.to_string().split_off("IBV_WC_".len())
}

/// Parses a status by its name or number, and accepts only those for which `is_possible` holds.
pub fn status(text: &str, is_possible: impl Fn(Status) -> bool) -> Result<Status> {
    let all = (0..32).filter_map(|number| Status::try_from(number).ok());
    let possible: Vec<_> = all.filter(|status| is_possible(*status)).collect();
    if let Some(status) = possible.iter().find(|it| number(text) == Some(**it as u64)) {
        return Ok(*status);
    }
    let names: Vec<_> = possible.iter().copied().map(short_name).collect();
    let words: Vec<_> = names.iter().map(String::as_str).zip(possible).collect();
    let text = text.to_ascii_uppercase();
    word(text.strip_prefix("IBV_WC_").unwrap_or(&text), &words)
        .map_err(|why| format!("for this op {why}"))
}

pub fn reason(text: &str) -> Result<u16> {
    let reason = count(text).ok().and_then(|reason| reason.try_into().ok());
    reason.ok_or_else(|| "it must be a number from 1 to 65535".into())
}

fn qpn(text: &str) -> Option<Qpn> {
    let number = number(text).filter(|number| *number <= Qpn::MULTICAST.get().into())?;
    Some(Qpn::new(number as u32))
}

/// No softverbs QP has a number in block 0, so such a number means the nth QP created.
pub fn qp(text: &str) -> Result<QpChoice> {
    match qpn(text).filter(|qpn| qpn.get() > 0) {
        Some(qpn) if qpn.block() == QpnBlock(0) => Ok(QpChoice::Created(qpn.get().into())),
        Some(qpn) => Ok(QpChoice::Numbered(qpn)),
        None => {
            Err("it must be a QP's number, or its place from 1 in the order of creation".into())
        }
    }
}

pub fn peer(text: &str) -> Result<PeerChoice> {
    let address = text
        .parse()
        .map(|ip: IpAddr| PeerChoice::Address(ip.into()));
    (address.ok().or(qpn(text).map(PeerChoice::Qp)))
        .ok_or_else(|| "it must be an IP address, a GID or a QP's number".into())
}

pub fn name(text: &str) -> Result<String> {
    match text.contains(|c: char| c == '/' || c == '=' || c.is_control()) {
        true => Err("it must be a plain name, with no directory".into()),
        false => Ok(text.into()),
    }
}
