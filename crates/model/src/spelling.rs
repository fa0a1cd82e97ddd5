//! Guessing the word that was meant.

/// How alike two words must be, from 0 to 1.
const CLOSE: f64 = 0.6;
/// A word's beginning stands for it, if it is this long.
const BEGINNING: usize = 4;

/// "; did you mean X?", if one of `words` is close to `typed`.
pub fn hint<'a>(typed: &str, words: impl IntoIterator<Item = &'a str>) -> String {
    hint_after("", typed, words)
}

/// The same, for words that all follow `prefix`, which would make any two look alike.
pub fn hint_after<'a>(
    prefix: &str,
    typed: &str,
    words: impl IntoIterator<Item = &'a str>,
) -> String {
    let typed = typed.to_lowercase();
    let likeness = |word: &str| {
        let word = word.to_lowercase();
        let begins = typed.len() >= BEGINNING && word.starts_with(&typed);
        let least = if begins { CLOSE } else { 0.0 };
        strsim::normalized_damerau_levenshtein(&typed, &word).max(least)
    };
    let scored = words.into_iter().map(|word| (likeness(word), word));
    // Of equals, this keeps the first.
    match scored.min_by(|a, b| b.0.total_cmp(&a.0)) {
        Some((CLOSE.., word)) => format!("; did you mean {prefix}{word}?"),
        _ => String::new(),
    }
}
