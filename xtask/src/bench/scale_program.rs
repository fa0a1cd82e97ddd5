//! Builds and runs the C program in `tests/scale`.

use std::path::PathBuf;

use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::benchmark::Testbed;
use crate::{pair, tools};

pub struct ScaleProgram(PathBuf);

/// What a job printed: lines of a name and a number.
pub struct JobOutput(pub String);

impl ScaleProgram {
    /// The program is linked with the system's libraries, as a stock program is.
    pub fn compile() -> Result<Self> {
        let program = env::current_exe()?.with_file_name("jobs");
        let mut cc = tools::cc();
        cc.args(["-O2", "-g", "-pthread", "-o"]).arg(&program);
        for folder in ["tests/scale", "tests/conformance/harness"] {
            let paths = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
            cc.args(paths.filter(|path| path.extension().is_some_and(|it| it == "c")));
        }
        tools::run(cc.args(["-libverbs", "-lrdmacm"]))?;
        Ok(Self(program))
    }

    pub fn run(&self, testbed: &Testbed, case: &str, size: u32, link: &str) -> Result<JobOutput> {
        let mut command = pair::softverbs_run(&testbed.softverbs);
        command.arg(&self.0).arg(case).env("SIZE", size.to_string());
        command.env("SOFTVERBS_LINK", link);
        command.env("SOFTVERBS_UDP_PORT", pair::free_port()?);
        testbed.cores.confine(&mut command);
        let output = command.output()?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(
            output.status.success(),
            "{case} ended with {}:\n{text}",
            output.status
        );
        Ok(JobOutput(text))
    }
}

impl JobOutput {
    pub fn get(&self, name: &str) -> Result<f64> {
        (self.0.lines())
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
            .with_context(|| format!("no figure `{name}` in:\n{}", self.0))
    }
}
