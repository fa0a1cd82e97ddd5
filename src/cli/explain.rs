//! `softverbs explain`, which prints sections of `docs/rules.md`.

use softverbs_observe::check::rule::Rule;

const RULES: &str = include_str!("../../docs/rules.md");

/// A rule's section of `docs/rules.md`, without its heading.
fn section(rule: Rule) -> &'static str {
    let after = RULES
        .split_once(&format!("\n### {rule}\n"))
        .unwrap_or_default()
        .1;
    after.split("\n##").next().unwrap_or_default().trim()
}

/// The section of one rule, or the first sentence of each.
pub fn text(rule: Option<Rule>) -> String {
    let summary = |rule: &Rule| {
        let first = section(*rule).split("\n\n").next().unwrap_or_default();
        format!("{:24}{}\n", rule.name(), first.replace('\n', " "))
    };
    match rule {
        Some(rule) => format!("{rule}\n\n{}\n", section(rule)),
        None => Rule::ALL.iter().map(summary).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_each_rule_once_and_in_order() {
        let headings: Vec<_> = RULES
            .lines()
            .filter_map(|line| line.strip_prefix("### "))
            .collect();
        assert_eq!(
            headings,
            Rule::ALL.iter().map(|rule| rule.name()).collect::<Vec<_>>()
        );
        assert!(Rule::ALL.iter().all(|rule| section(*rule).contains("\n\n")));
    }
}
