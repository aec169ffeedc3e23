//! Columns that are as wide as what they hold.

use std::fmt::{self, Display, Formatter};

pub(super) enum Column {
    Left(&'static str),
    Right(&'static str),
}

pub(super) struct Table<const N: usize> {
    columns: [Column; N],
    rows: Vec<[String; N]>,
}

/// Another user's process chooses some of our text, and must not control the terminal with it.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

impl<const N: usize> Table<N> {
    /// Without rows it prints nothing, and otherwise it starts with an empty line.
    pub(super) fn new(columns: [Column; N], rows: impl Iterator<Item = [String; N]>) -> Self {
        let headings = columns.each_ref().map(|column| match column {
            Column::Left(heading) | Column::Right(heading) => (*heading).to_owned(),
        });
        let rows = rows.map(|row| row.map(|cell| printable(&cell)));
        let rows = [headings].into_iter().chain(rows).collect();
        Self { columns, rows }
    }
}

impl<const N: usize> Display for Table<N> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        if self.rows.len() == 1 {
            return Ok(());
        }
        let widths: [usize; N] = std::array::from_fn(|index| {
            let widths = self.rows.iter().map(|row| row[index].chars().count());
            widths.max().unwrap_or(0)
        });
        writeln!(out)?;
        for row in &self.rows {
            let cells = row.iter().zip(&self.columns).zip(widths);
            let cells = cells.map(|((cell, column), width)| match column {
                Column::Left(_) => format!("  {cell:<width$}"),
                Column::Right(_) => format!("  {cell:>width$}"),
            });
            writeln!(out, "{}", cells.collect::<String>().trim_end())?;
        }
        Ok(())
    }
}
