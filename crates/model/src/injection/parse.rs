//! The parser of fault specs.

use std::fmt;
use std::str::FromStr;

use super::{
    FaultEffect, FaultSchedule, FaultableCall, HostAction, Injection, RequestKind, Selection,
    values,
};
use crate::spelling::hint;
use crate::{QpType, Status, text_file};

/// The keys that say what goes wrong. A spec has exactly one of them.
const EFFECTS: &[&str] = &[
    "call",
    "op",
    "drop",
    "duplicate",
    "reorder",
    "corrupt",
    "delay",
    "latency",
    "bandwidth",
    "port",
    "fatal",
    "cm",
    "cut",
    "heal",
    "kill",
];
const COUNTS: &[&str] = &["nth", "every", "times", "probability"];
const OTHERS: &[&str] = &[
    "errno", "status", "reason", "after", "for", "program", "device", "qp", "peer",
];

/// The reason code that `rdma_reject` sends: consumer reject.
const CONSUMER_REJECT: u16 = 28;

/// An invalid fault spec, and what is wrong with it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{spec:?}: {why}")]
pub struct BadSpec {
    spec: String,
    why: String,
}

impl BadSpec {
    pub(super) fn new(spec: &str, why: String) -> Self {
        Self {
            spec: spec.into(),
            why,
        }
    }
}

pub(super) fn never(why: impl fmt::Display) -> String {
    format!("it can never fire: {why}")
}

/// A list of specs, separated by line ends or semicolons. `#` begins a comment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Injections(pub Vec<Injection>);

impl Injections {
    pub fn without_comment(line: &str) -> &str {
        line.split('#').next().unwrap_or(line)
    }
}

impl FromStr for Injections {
    type Err = BadSpec;

    fn from_str(text: &str) -> Result<Self, BadSpec> {
        let specs =
            text_file::lines(text).flat_map(|(_, line)| Self::without_comment(line).split(';'));
        let specs = specs.map(str::trim).filter(|spec| !spec.is_empty());
        specs.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Injections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let specs: Vec<_> = self.0.iter().map(|fault| &*fault.text).collect();
        f.write_str(&specs.join(";"))
    }
}

impl FromStr for Injection {
    type Err = BadSpec;

    fn from_str(spec: &str) -> Result<Self, BadSpec> {
        parse(spec).map_err(|why| BadSpec::new(spec, why))
    }
}

fn parse(spec: &str) -> Result<Injection, String> {
    let mut fields = Fields::split(spec)?;
    let text = fields.to_string();
    let kind = fields.kind()?;
    let mut selection = Selection::default();
    let effect = fields.effect(kind, &mut selection.schedule)?;
    fields.select(effect, &mut selection)?;
    let injection = Injection {
        effect,
        selection,
        text,
    };
    if let Some((key, _)) = fields.0.first() {
        return Err(match effect {
            FaultEffect::Call { .. } if matches!(*key, "qp" | "peer") => {
                never(format_args!("the call takes no QP, so it has no {key}"))
            }
            _ if effect.is_port_or_device_fault() && matches!(*key, "qp" | "peer") => {
                format!(
                    "{key} picks the request that sets it off, so give nth, every or probability too"
                )
            }
            _ => format!("{key} does not go with this kind of fault"),
        });
    }
    Ok(injection)
}

/// The keys of a spec that the parser has not consumed yet, with their values.
struct Fields<'a>(Vec<(&'static str, Option<&'a str>)>);

impl<'a> Fields<'a> {
    fn split(spec: &'a str) -> Result<Self, String> {
        if spec.starts_with('@') {
            return Err("only the softverbs command reads a file of faults".into());
        }
        if spec.len() > Injection::MAX_LEN {
            return Err(format!("it has more than {} bytes", Injection::MAX_LEN));
        }
        let mut fields = Self(Vec::new());
        for field in spec.split(',').filter(|field| !field.trim().is_empty()) {
            let (typed, value) = match field.split_once('=') {
                Some((key, value)) => (key.trim(), Some(value.trim())),
                None => (field.trim(), None),
            };
            let keys = || [EFFECTS, COUNTS, OTHERS].into_iter().flatten().copied();
            let Some(key) = keys().find(|key| key.eq_ignore_ascii_case(typed)) else {
                return Err(format!("{typed:?} is not a key{}", hint(typed, keys())));
            };
            if fields.has(key) {
                return Err(format!("{key} is given twice"));
            }
            if value.is_some_and(|value| value.contains(['=', ';', '#'])) {
                return Err(format!("a comma must follow the value of {key}"));
            }
            fields.0.push((key, value));
        }
        Ok(fields)
    }

    fn has(&self, key: &str) -> bool {
        self.0.iter().any(|(other, _)| *other == key)
    }

    fn kind(&self) -> Result<&'static str, String> {
        let mut kinds = (self.0.iter().map(|(key, _)| *key)).filter(|key| EFFECTS.contains(key));
        match (kinds.next(), kinds.next()) {
            (Some(kind), None) => Ok(kind),
            (Some(one), Some(other)) => Err(format!(
                "{one} and {other} are two faults: give each a spec of its own"
            )),
            _ if self.0.contains(&("device", Some("fatal"))) => {
                Err("device picks a device by name; did you mean fatal?".into())
            }
            _ => Err(format!(
                "it names no fault: it needs one of {}",
                EFFECTS.join(", ")
            )),
        }
    }

    /// Consumes `key` if it is present, and returns its value if it has one.
    fn remove(&mut self, key: &str) -> Option<Option<&'a str>> {
        let at = self.0.iter().position(|(other, _)| *other == key)?;
        Some(self.0.remove(at).1)
    }

    fn optional<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let read = |value: Option<&str>| match value.filter(|value| !value.is_empty()) {
            Some(value) => read(value).map_err(|why| format!("{key} is {value:?}: {why}")),
            None => Err(format!("{key} needs a value")),
        };
        self.remove(key).map(read).transpose()
    }

    fn effect(
        &mut self,
        kind: &'static str,
        schedule: &mut FaultSchedule,
    ) -> Result<FaultEffect, String> {
        let packet = match kind {
            "drop" => FaultEffect::Drop,
            "duplicate" => FaultEffect::Duplicate,
            "reorder" => FaultEffect::Reorder,
            "corrupt" => FaultEffect::Corrupt,
            "fatal" => {
                let value = self.remove(kind).flatten();
                return value.map_or(Ok(FaultEffect::Fatal), |_| {
                    Err("fatal takes no value".into())
                });
            }
            _ => {
                let effect = self.optional(kind, |value| parse_effect(kind, value))?;
                return self.apply_options(effect.expect("the key was found"));
            }
        };
        if self.0.contains(&(kind, None)) {
            self.remove(kind);
        } else if self.has("probability") {
            return Err(format!("the value of {kind} is its probability already"));
        }
        schedule.probability =
            (self.optional(kind, values::probability)?).unwrap_or(FaultSchedule::CERTAIN);
        Ok(packet)
    }

    /// Overrides the defaults of `effect` from keys such as `errno` and `status`.
    fn apply_options(&mut self, mut effect: FaultEffect) -> Result<FaultEffect, String> {
        match &mut effect {
            FaultEffect::Call { errno, .. } => self.set(errno, "errno", values::errno)?,
            FaultEffect::Request { kind, status } => self.set(status, "status", |text| {
                values::status(text, |status| kind.can_end_with(status, QpType::Rc))
            })?,
            FaultEffect::Receive(status) => self.set(status, "status", |text| {
                use Status::*;
                values::status(text, |status| {
                    matches!(
                        status,
                        LocalLength | LocalQpOperation | LocalProtection | LocalAccess | General
                    )
                })
            })?,
            FaultEffect::PortDown(during) | FaultEffect::Host(_, HostAction::Cut(during)) => {
                *during = self.optional("for", values::nonzero_time)?;
            }
            FaultEffect::Reject(reason) => self.set(reason, "reason", values::reason)?,
            _ => {}
        }
        Ok(effect)
    }

    fn set<T>(
        &mut self,
        place: &mut T,
        key: &str,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<(), String> {
        if let Some(value) = self.optional(key, read)? {
            *place = value;
        }
        Ok(())
    }

    /// Consumes the selector keys that apply to `effect`.
    fn select(&mut self, effect: FaultEffect, selection: &mut Selection) -> Result<(), String> {
        self.set(&mut selection.after, "after", values::time)?;
        if let FaultEffect::Host(..) = effect {
            return Ok(());
        }
        selection.program = self.optional("program", values::name)?;
        selection.device = self.optional("device", values::name)?;
        selection.is_counted = ["nth", "every", "probability"]
            .iter()
            .any(|key| self.has(key));
        let is_timed = effect.is_port_or_device_fault() && !selection.is_counted;
        if !is_timed && !matches!(effect, FaultEffect::Latency(_) | FaultEffect::Bandwidth(_)) {
            self.count(&mut selection.schedule)?;
        }
        if !is_timed {
            selection.during = self.optional("for", values::nonzero_time)?;
        }
        let has_qp = match effect {
            FaultEffect::Call { call, .. } => call.takes_qp(),
            FaultEffect::Disconnect => true,
            _ => !is_timed,
        };
        if has_qp {
            selection.qp = self.optional("qp", values::qp)?;
            selection.peer = self.optional("peer", values::peer)?;
        }
        Ok(())
    }

    fn count(&mut self, schedule: &mut FaultSchedule) -> Result<(), String> {
        let every = self.optional("every", values::count)?;
        schedule.every = every.unwrap_or(1);
        let range = self.optional("nth", values::counts)?;
        (schedule.first, schedule.last) = range.unwrap_or((schedule.every, u64::MAX));
        if every.is_some() && schedule.first == schedule.last {
            let first = schedule.first;
            return Err(format!("every needs a range, such as nth={first}.."));
        }
        self.set(&mut schedule.times, "times", values::count)?;
        self.set(
            &mut schedule.probability,
            "probability",
            values::probability,
        )
    }
}

impl fmt::Display for Fields<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spell = |(key, value): &(&str, Option<&str>)| match value {
            Some(value) => format!("{key}={value}"),
            None => key.to_string(),
        };
        f.write_str(&self.0.iter().map(spell).collect::<Vec<_>>().join(","))
    }
}

/// The effect that `kind=value` names, with its defaults.
fn parse_effect(kind: &str, value: &str) -> Result<FaultEffect, String> {
    let request = |kind| FaultEffect::Request {
        kind,
        status: Status::General,
    };
    match kind {
        "call" => match FaultableCall::names().find(|name| name.eq_ignore_ascii_case(value)) {
            Some(name) => Ok(FaultEffect::Call {
                call: FaultableCall::of(name),
                errno: libc::ENOMEM,
            }),
            None => Err(format!(
                "it is not a verbs or CM call that can fail{}",
                hint(value, FaultableCall::names())
            )),
        },
        "op" => values::word(
            value,
            &[
                ("send", request(RequestKind::Send)),
                ("write", request(RequestKind::Write)),
                ("read", request(RequestKind::Read)),
                ("atomic", request(RequestKind::Atomic)),
                ("flush", request(RequestKind::Flush)),
                ("bind", request(RequestKind::Bind)),
                ("invalidate", request(RequestKind::Invalidate)),
                ("any", request(RequestKind::Any)),
                ("recv", FaultEffect::Receive(Status::General)),
            ],
        ),
        "delay" => values::nonzero_time(value).map(FaultEffect::Delay),
        "latency" => values::nonzero_time(value).map(FaultEffect::Latency),
        "bandwidth" => values::rate(value).map(FaultEffect::Bandwidth),
        "cut" => Ok(FaultEffect::Host(value.parse()?, HostAction::Cut(None))),
        "heal" => Ok(FaultEffect::Host(value.parse()?, HostAction::Heal)),
        "kill" => Ok(FaultEffect::Host(value.parse()?, HostAction::Kill)),
        "port" => values::word(
            value,
            &[
                ("down", FaultEffect::PortDown(None)),
                ("up", FaultEffect::PortUp),
            ],
        ),
        _ => values::word(
            value,
            &[
                ("reject", FaultEffect::Reject(CONSUMER_REJECT)),
                ("timeout", FaultEffect::Timeout),
                ("disconnect", FaultEffect::Disconnect),
            ],
        ),
    }
}
