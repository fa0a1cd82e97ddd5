//! Helpers for writing messages.

/// Escapes control characters and bidirectional overrides, so that text from a program, a file or a
/// peer cannot control the terminal or reorder the line.
pub fn plain(text: &str) -> String {
    let is_bidi_control = |c| matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut plain = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || is_bidi_control(c) {
            true => plain.extend(c.escape_default()),
            false => plain.push(c),
        }
    }
    plain
}

/// Writes a count with its noun, as in "1 byte" or "2 bytes".
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// Adds the indefinite article, as in "a region", "an SRQ" or "a UD QP". A word in capitals is
/// taken to be spoken letter by letter.
pub fn one(noun: impl ToString) -> String {
    let noun = noun.to_string();
    let begins_with_vowel = noun.starts_with(|c| "aeiouAEFHILMNORSX".contains(c));
    format!("{} {noun}", if begins_with_vowel { "an" } else { "a" })
}

/// Whether `pattern` matches all of `text`. A `*` in it stands for any text.
pub fn matches_wildcard(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text
        .strip_prefix(first)
        .and_then(|text| text.strip_suffix(last));
    let after = |text| {
        middle
            .split('*')
            .try_fold(text, |text: &str, part| Some(text.split_once(part)?.1))
    };
    inner.and_then(after).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_does() {
        for (pattern, text, expected) in [
            ("pool_*", "pool_init", true),
            ("*_init", "pool_init", true),
            ("p*l*i*t", "pool_init", true),
            ("pool", "pool_init", false),
            ("ab*ba", "aba", false),
            ("a*c*b*d", "abcd", false),
            ("p.ol", "pool", false),
        ] {
            assert_eq!(
                matches_wildcard(pattern, text),
                expected,
                "{pattern} on {text}"
            );
        }
    }

    #[test]
    fn the_article_follows_the_sound() {
        let nouns = [
            "region",
            "address handle",
            "SRQ",
            "RDMA read",
            "UD QP",
            "CQ",
        ];
        let articles = nouns.map(|noun| one(noun).replace(noun, ""));
        assert_eq!(articles, ["a ", "an ", "an ", "an ", "a ", "a "]);
    }

    #[test]
    fn a_name_cannot_clear_the_screen_or_reverse_the_line() {
        assert_eq!(
            plain("é\x1b[2J\u{9b}\u{202e}\n"),
            r"é\u{1b}[2J\u{9b}\u{202e}\n"
        );
    }
}
