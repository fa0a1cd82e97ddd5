//! Trims a call stack to the program's own frames, and shortens their names for display.

use super::finding::StackFrame;
use super::options::HOOKS;

/// Source files of verbs wrappers that are compiled into the program. They are recognised by path
/// because, with only line tables, an inlined function's name lacks its module.
const INLINED: [&str; 4] = [
    "infiniband/verbs.h",
    "rdma/rdma_verbs.h",
    "src/api/qp/",
    "src/api/cq/",
];

/// Keeps the frames from the caller of the verb up to `main` or the thread's start function.
pub fn of_program(all: impl Iterator<Item = StackFrame>) -> Vec<StackFrame> {
    let mut frames: Vec<_> = all.take_while(|frame| !is_rust_runtime(frame)).collect();
    frames.drain(
        ..frames
            .iter()
            .rposition(is_rust_api)
            .map_or(0, |last| last + 1),
    );
    frames.drain(..frames.iter().take_while(|frame| is_verbs(frame)).count());
    if let Some(main) = frames.iter().position(is_main) {
        frames.truncate(main + 1);
    }
    let is_libc = |frame: &mut StackFrame| file_name(&frame.module).starts_with("libc.so");
    while frames.pop_if(is_libc).is_some() {}
    frames
}

fn is_named(frame: &StackFrame, test: impl FnOnce(&str) -> bool) -> bool {
    frame.function.as_deref().is_some_and(test)
}

fn is_verbs(frame: &StackFrame) -> bool {
    match &frame.file {
        _ if file_name(&frame.module) == HOOKS => true,
        Some(file) => INLINED.iter().any(|part| file.contains(part)),
        None => is_named(frame, |name| {
            name.trim_start_matches('_').starts_with("ibv_")
        }),
    }
}

fn is_main(frame: &StackFrame) -> bool {
    is_named(frame, |name| matches!(name, "main" | "__libc_start_main"))
}

/// Whether the frame is in the `softverbs` crate, which a Rust program links into its own binary.
fn is_rust_api(frame: &StackFrame) -> bool {
    is_named(frame, |name| {
        name.trim_start_matches('<').starts_with("softverbs::")
    })
}

/// Whether the frame is where Rust's standard library calls `main`, a thread's closure or a test.
fn is_rust_runtime(frame: &StackFrame) -> bool {
    is_named(frame, |name| name.contains("__rust_begin_short_backtrace"))
}

/// The last part of a path.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A function's name, without the list of parameters that a C++ name ends with.
pub fn without_parameters(name: &str) -> &str {
    let bare = name.trim_end_matches(" const");
    let mut depth = 0;
    let start = bare.rfind(|c| {
        depth += i32::from(c == ')') - i32::from(c == '(');
        depth == 0
    });
    let before = start.filter(|_| bare.ends_with(')')).map(|at| &bare[..at]);
    before
        .filter(|before| !before.ends_with("operator"))
        .unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_list_of_a_name_is_its_parameters() {
        for (name, bare) in [
            ("pool_init", "pool_init"),
            (
                "(anonymous namespace)::f(void (*)(int)) const",
                "(anonymous namespace)::f",
            ),
            ("Task::operator()(int)", "Task::operator()"),
            ("operator()", "operator()"),
            ("invoke<main()::<lambda()> >", "invoke<main()::<lambda()> >"),
        ] {
            assert_eq!(without_parameters(name), bare);
        }
    }
}
