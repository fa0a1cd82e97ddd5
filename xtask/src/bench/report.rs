//! Numbers, verdicts and tables, as they stand in `docs/performance.md`.

/// Three significant digits.
pub fn number(value: f64) -> String {
    let decimals = match value == 0.0 {
        true => 0.0,
        false => 2.0 - value.abs().log10().floor(),
    };
    format!("{value:.*}", decimals.clamp(0.0, 5.0) as usize)
}

pub fn verdict(target: &str, is_met: bool) -> String {
    format!("{target}{}", if is_met { "" } else { ": **missed**" })
}

/// A Markdown table whose first line is its head. The columns line up in a terminal too.
pub fn table(lines: &[Vec<String>]) -> String {
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<usize> = (0..lines[0].len()).filter_map(width).collect();
    let rule = widths.iter().map(|width| "-".repeat(*width)).collect();
    let mut text = String::new();
    for line in [&lines[0], &rule].into_iter().chain(&lines[1..]) {
        for (cell, width) in line.iter().zip(&widths) {
            text += &format!("| {cell:width$} ");
        }
        text += "|\n";
    }
    text
}

pub fn line<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_have_three_digits() {
        let shown = [0.0, 0.04321, 4.321, 43.21, 4321.0].map(number);
        assert_eq!(shown, ["0", "0.0432", "4.32", "43.2", "4321"]);
    }

    #[test]
    fn columns_line_up() {
        let text = table(&[line(["test", "x"]), line(["a", "1 µs"])]);
        assert_eq!(text, "| test | x    |\n| ---- | ---- |\n| a    | 1 µs |\n");
    }
}
