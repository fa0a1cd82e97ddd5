//! `--call`, `--except` and `--qp`: which steps of a trace are shown.

use std::cell::RefCell;
use std::collections::HashSet;

use softverbs_model::Qpn;
use softverbs_model::text::matches_wildcard;
use softverbs_observe::trace::{Call, Item, Object, Step};

#[derive(clap::Args)]
pub struct Filter {
    /// Show only these calls, with their completions and events; * stands for any text
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = call_pattern)]
    call: Vec<String>,
    /// Leave these calls out
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = call_pattern)]
    except: Vec<String>,
    /// Show only what concerns these QPs: a number, or a name such as qp2 for each process's second QP
    #[arg(long, value_name = "QP", value_delimiter = ',', value_parser = qp_pattern)]
    qp: Vec<QpPattern>,
    /// The places in `call` and in `qp` of the patterns that have matched.
    #[arg(skip)]
    matched: [RefCell<HashSet<usize>>; 2],
}

#[derive(Clone, Debug, PartialEq)]
enum QpPattern {
    Number(Qpn),
    Name(String),
}

fn call_pattern(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let is_name = !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_*".contains(c));
    is_name
        .then_some(text)
        .ok_or("it must be a function's name, such as ibv_post_send or 'rdma_*'")
}

fn qp_pattern(text: &str) -> Result<QpPattern, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let number = |number: u32| {
        (number == Qpn::new(number).get()).then(|| QpPattern::Number(Qpn::new(number)))
    };
    let pattern = if let Some(ordinal) = text.strip_prefix("qp") {
        ordinal
            .parse::<u64>()
            .ok()
            .map(|ordinal| QpPattern::Name(format!("qp{ordinal}")))
    } else if let Some(digits) = text.strip_prefix("0x") {
        u32::from_str_radix(digits, 16).ok().and_then(number)
    } else {
        text.parse().ok().and_then(number)
    };
    pattern.ok_or("it must be a QP number of 24 bits, such as 0x8000, or a name such as qp2")
}

/// Whether any of the patterns matches, or there are none. Notes those that do.
fn any<T>(patterns: &[T], matched: &RefCell<HashSet<usize>>, test: impl Fn(&T) -> bool) -> bool {
    let matching = (0..patterns.len()).filter(|at| test(&patterns[*at]));
    matching
        .inspect(|at| _ = matched.borrow_mut().insert(*at))
        .count()
        > 0
        || patterns.is_empty()
}

impl Filter {
    /// A call that begins is let through by its name alone, since its QPs are not known yet. So is its
    /// return, which [`Filter::shows`] then decides on.
    pub fn takes(&self, step: Step<'_>) -> bool {
        match step {
            Step::Entered(call) | Step::Returned(call) => self.takes_function(&call.function),
            Step::EmptyPolls(polls) => self.takes_function(polls.function) && self.qp.is_empty(),
            Step::Abandoned { work, .. } => self.call.is_empty() && self.takes_object(&work.queue),
            Step::Gap { .. } => true,
        }
    }

    pub fn shows(&self, call: &Call) -> bool {
        self.qp.is_empty() || call.touched().any(|object| self.takes_object(object))
    }

    /// The items of a call that are shown. One poll can give the completions of many QPs.
    pub fn items<'a>(&self, call: &'a Call) -> impl Iterator<Item = &'a Item> {
        let is_shown = |item: &&Item| {
            item.object()
                .map_or(self.qp.is_empty(), |it| self.takes_object(it))
        };
        call.items.iter().filter(is_shown)
    }

    fn takes_function(&self, function: &str) -> bool {
        let matches = |pattern: &String| matches_wildcard(pattern, function);
        any(&self.call, &self.matched[0], matches) && !self.except.iter().any(matches)
    }

    fn takes_object(&self, object: &Object) -> bool {
        any(&self.qp, &self.matched[1], |pattern| match pattern {
            QpPattern::Number(qpn) => object.qpn == Some(*qpn),
            QpPattern::Name(name) => object.name == *name,
        })
    }

    /// A message for each pattern that has matched nothing, as a mistyped one does.
    pub fn unused(&self) -> impl Iterator<Item = String> {
        let calls = self
            .call
            .iter()
            .map(|name| format!("--call {name}: no such call was made"));
        let qps = self.qp.iter().map(|pattern| match pattern {
            QpPattern::Number(qpn) => format!("--qp {qpn}: no call that is shown was on this QP"),
            QpPattern::Name(name) => format!("--qp {name}: no call that is shown was on this QP"),
        });
        let is_unused = |list: usize, at| !self.matched[list].borrow().contains(&at);
        let calls = calls.enumerate().filter(move |(at, _)| is_unused(0, *at));
        let qps = qps.enumerate().filter(move |(at, _)| is_unused(1, *at));
        calls.chain(qps).map(|(_, message)| message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_qp_is_given_by_its_number_or_its_name() {
        assert_eq!(
            qp_pattern("0X8000"),
            Ok(QpPattern::Number(Qpn::new(0x8000)))
        );
        assert_eq!(qp_pattern(" 17"), Ok(QpPattern::Number(Qpn::new(17))));
        assert_eq!(qp_pattern("QP2"), Ok(QpPattern::Name("qp2".into())));
        for text in ["", "qp", "0x1000000", "-1", "cq1"] {
            assert!(qp_pattern(text).is_err(), "{text}");
        }
    }
}
