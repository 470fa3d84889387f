//! Text in columns.

use std::io::{self, Write};

/// Control characters never reach the terminal.
pub(super) fn harmless(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// An empty cell shows as a dash.
pub(super) fn write<const N: usize>(
    out: &mut dyn Write,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let clean = |cell: String| if cell.is_empty() { "-".to_owned() } else { harmless(&cell) };
    let rows: Vec<[String; N]> =
        std::iter::once(headings.map(str::to_owned)).chain(rows).map(|row| row.map(clean)).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let line: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width + 2 - cell.chars().count())))
            .collect();
        writeln!(out, "{}", line.trim_end())
    })
}
