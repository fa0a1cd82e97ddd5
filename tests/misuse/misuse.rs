//! The classic mistakes do not compile.
//!
//! In each file of `cases`, a line that ends with `//~ CODE` must have that error, and no other line
//! any. The compiler's wording changes between its releases, so that is not compared.

use std::fs;
use std::path::Path;

#[test]
fn each_mistake_has_its_error() {
    let copies = Path::new(env!("CARGO_TARGET_TMPDIR")).join("misuse");
    let _ = fs::remove_dir_all(&copies);
    fs::create_dir_all(&copies).unwrap();
    // SAFETY: this is the only test of its process, and has started no thread.
    unsafe { std::env::set_var("TRYBUILD", "overwrite") };

    let (runner, mut cases) = (trybuild::TestCases::new(), Vec::new());
    for case in fs::read_dir("cases").unwrap().map(Result::unwrap) {
        let copy = copies.join(case.file_name());
        fs::copy(case.path(), &copy).unwrap();
        runner.compile_fail(&copy);
        cases.push(copy);
    }
    drop(runner);

    assert!(!cases.is_empty());
    for case in cases {
        let source = fs::read_to_string(&case).unwrap();
        let stderr = fs::read_to_string(case.with_extension("stderr")).unwrap();
        assert_eq!(reported(&stderr), marked(&source), "{stderr}");
    }
}

/// The lines that have a mark, with its code.
fn marked(source: &str) -> Vec<(usize, &str)> {
    let marks = source.lines().map(|line| Some(line.split_once("//~ ")?.1));
    (1..)
        .zip(marks)
        .filter_map(|(line, code)| Some((line, code?)))
        .collect()
}

/// The same of the errors. Each begins `error[CODE]: ...`, and goes on `--> FILE:LINE:COLUMN`.
fn reported(stderr: &str) -> Vec<(usize, &str)> {
    let pairs = stderr.lines().zip(stderr.lines().skip(1));
    let errors = pairs.filter_map(|(head, place)| {
        let code = head.strip_prefix("error")?.split([':', ']']).next()?;
        let line = place.rsplit(':').nth(1)?.parse().ok()?;
        Some((line, code.trim_start_matches('[')))
    });
    let mut errors: Vec<_> = errors.collect();
    errors.sort();
    errors.dedup();
    errors
}
