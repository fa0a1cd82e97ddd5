//! Searches the stacks of a finding. `tests/interop` uses this too.

/// Whether a stack of a finding has a source line in `function`.
pub fn names_a_line_of(finding: &serde_json::Value, function: &str) -> bool {
    let stacks = finding["stacks"].as_array().into_iter().flatten();
    let mut frames = stacks.flat_map(|stack| stack["frames"].as_array().into_iter().flatten());
    frames.any(|frame| frame["function"] == function && frame["line"].is_u64())
}
