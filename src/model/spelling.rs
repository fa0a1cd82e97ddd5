//! Guessing the word that was meant.

/// "; did you mean X?", if one of `words` is close to `typed`.
pub fn hint<'a>(typed: &str, words: impl IntoIterator<Item = &'a str>) -> String {
    let typed = typed.to_lowercase();
    let likeness =
        |word: &str| strsim::normalized_damerau_levenshtein(&typed, &word.to_lowercase());
    let scored = words.into_iter().map(|word| (likeness(word), word));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((0.6.., word)) => format!("; did you mean {word}?"),
        _ => String::new(),
    }
}
