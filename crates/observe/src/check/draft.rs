//! What a rule has found, before the peer is asked and the addresses become source lines.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use super::peer_evidence::PeerQuery;
use super::rule::{Rule, Severity};
use softverbs_model::AddressVector;
use softverbs_os::log;
use softverbs_os::stack::CallSite;

#[derive(Debug)]
pub struct Draft {
    pub rule: Rule,
    pub severity: Severity,
    pub message: String,
    pub facts: Vec<String>,
    pub stacks: Vec<(String, CallSite)>,
    pub hardware: String,
    pub help: String,
    /// What to ask the process of a QP, if the address, where there is one, leads to this host.
    pub question: Option<(PeerQuery, Option<AddressVector>)>,
}

impl Draft {
    pub fn new(severity: Severity, rule: Rule, message: impl ToString) -> Self {
        Self {
            rule,
            severity,
            message: message.to_string(),
            facts: Vec::new(),
            stacks: Vec::new(),
            hardware: String::new(),
            help: String::new(),
            question: None,
        }
    }

    pub fn error(rule: Rule, message: impl ToString) -> Self {
        Self::new(Severity::Error, rule, message)
    }

    pub fn warning(rule: Rule, message: impl ToString) -> Self {
        Self::new(Severity::Warning, rule, message)
    }

    pub fn fact(mut self, fact: impl ToString) -> Self {
        self.facts.push(fact.to_string());
        self
    }

    /// Adds a call that is involved, if there is one.
    pub fn at<'a>(mut self, label: impl ToString, site: impl Into<Option<&'a CallSite>>) -> Self {
        self.stacks
            .extend(site.into().map(|site| (label.to_string(), site.clone())));
        self
    }

    /// Puts the call that is blamed, and the fact that says what it was about, first.
    pub fn blame(mut self, fact: impl ToString, label: &str, site: &CallSite) -> Self {
        self.facts.insert(0, fact.to_string());
        self.stacks.insert(0, (label.into(), site.clone()));
        self
    }

    pub fn hardware(self, text: impl ToString) -> Self {
        Self {
            hardware: text.to_string(),
            ..self
        }
    }

    pub fn help(self, text: impl ToString) -> Self {
        Self {
            help: text.to_string(),
            ..self
        }
    }

    pub fn ask(self, question: PeerQuery, address: Option<AddressVector>) -> Self {
        Self {
            question: Some((question, address)),
            ..self
        }
    }
}

/// Numbers the findings of a process, and counts their repeats.
#[derive(Default)]
pub struct Drafts {
    numbers: HashMap<u64, usize>,
    counts: Vec<u64>,
    fresh: Vec<(usize, Draft)>,
    repeated: BTreeSet<usize>,
    /// Whether anything has been raised, for the first time or again, since this was cleared.
    pub has_raised: bool,
}

impl Drafts {
    /// Counts a finding that `identity` tells from the others, and drafts it only the first time.
    pub fn raise(&mut self, identity: impl Hash, draft: impl FnOnce() -> Draft) {
        if !self.repeat(&identity) {
            self.numbers.insert(log::kind(identity), self.counts.len());
            self.fresh.push((self.counts.len(), draft()));
            self.counts.push(1);
            self.has_raised = true;
        }
    }

    /// Counts a finding if it has been raised before, and says so.
    pub fn repeat(&mut self, identity: impl Hash) -> bool {
        let Some(&number) = self.numbers.get(&log::kind(identity)) else {
            return false;
        };
        self.counts[number] += 1;
        self.repeated.insert(number);
        self.has_raised = true;
        true
    }

    /// As [`Drafts::raise`], off the data path, where a draft's own words can tell it from others.
    pub fn add(&mut self, draft: Draft) {
        let site = draft.stacks.first().map(|(_, site)| site.clone());
        self.raise(
            (draft.rule, draft.severity, draft.message.clone(), site),
            || draft,
        );
    }

    pub fn take_fresh(&mut self) -> Vec<(usize, Draft)> {
        std::mem::take(&mut self.fresh)
    }

    pub fn count(&self, number: usize) -> u64 {
        self.counts[number]
    }

    /// The counts that have changed since the last call.
    pub fn take_counts(&mut self) -> Vec<(usize, u64)> {
        let repeated = std::mem::take(&mut self.repeated).into_iter();
        repeated
            .map(|number| (number, self.counts[number]))
            .collect()
    }
}
