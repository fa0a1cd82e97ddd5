//! Spelling suggestions for error messages.

/// The least similarity, from 0 to 1, at which a word is suggested.
const MIN_SIMILARITY: f64 = 0.6;
/// A prefix of at least this length also counts as similar to the whole word.
const MIN_PREFIX: usize = 4;

/// Returns "; did you mean X?" if one of `words` is similar to `typed`, and otherwise nothing.
pub fn hint<'a>(typed: &str, words: impl IntoIterator<Item = &'a str>) -> String {
    hint_after("", typed, words)
}

/// Like [`hint`], for words that share `prefix`. The arguments omit it, because it would make any
/// two words look similar.
pub fn hint_after<'a>(
    prefix: &str,
    typed: &str,
    words: impl IntoIterator<Item = &'a str>,
) -> String {
    let typed = typed.to_lowercase();
    let similarity = |word: &str| {
        let word = word.to_lowercase();
        let is_prefix = typed.len() >= MIN_PREFIX && word.starts_with(&typed);
        let least = if is_prefix { MIN_SIMILARITY } else { 0.0 };
        strsim::normalized_damerau_levenshtein(&typed, &word).max(least)
    };
    let scored = words.into_iter().map(|word| (similarity(word), word));
    // `min_by` keeps the first of equally similar words, and `max_by` would keep the last.
    match scored.min_by(|a, b| b.0.total_cmp(&a.0)) {
        Some((MIN_SIMILARITY.., word)) => format!("; did you mean {prefix}{word}?"),
        _ => String::new(),
    }
}
