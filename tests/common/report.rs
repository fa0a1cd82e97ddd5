//! Requires that the checker found no error in any program that ran on a host.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::host::SOFTVERBS;
use super::process::Run;

/// Fails the test when it is dropped, unless this report exists and has no error.
pub(super) struct CleanReport(pub PathBuf);

impl Drop for CleanReport {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert!(fs::exists(&self.0).unwrap(), "no program was checked");
            let mut report = Command::new(SOFTVERBS);
            print!("{}", report.arg("report").arg(&self.0).succeeds().stdout);
        }
    }
}
