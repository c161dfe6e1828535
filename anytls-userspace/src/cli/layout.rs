//! Text for people: sizes, ages and tables. Names from outside are escaped here.

use console::{Alignment, Style, Term, measure_text_width, pad_str, truncate_str};

use crate::text::Printable;

/// Rows and columns, where there is no terminal to ask.
pub const USUAL_SIZE: (usize, usize) = (24, 80);

/// The terminal's rows and columns, if the output is one.
pub fn terminal_size() -> Option<(usize, usize)> {
    let (rows, columns) = Term::stdout().size_checked()?;
    Some((rows.into(), columns.into()))
}

/// At most eight characters, such as `1.2 MiB`.
pub fn bytes(count: u64) -> String {
    let mut tenths = u128::from(count) * 10;
    let mut units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"].as_slice();
    while tenths >= 10_000 {
        (tenths, units) = (tenths / 1024, &units[1..]);
    }
    match units[0] {
        unit if unit == "B" || tenths >= 1000 => format!("{} {unit}", tenths / 10),
        unit => format!("{}.{} {unit}", tenths / 10, tenths % 10),
    }
}

/// Its two largest units, such as `3h12m`.
pub fn age(seconds: u64) -> String {
    match (
        seconds / 86_400,
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60,
    ) {
        (0, 0, 0, seconds) => format!("{seconds}s"),
        (0, 0, minutes, seconds) => format!("{minutes}m{seconds:02}s"),
        (0, hours, minutes, _) => format!("{hours}h{minutes:02}m"),
        (days, hours, ..) => format!("{days}d{hours:02}h"),
    }
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn cut(text: &str, width: usize) -> String {
    if measure_text_width(text) <= width {
        return text.into();
    }
    truncate_str(text, width, "~").into()
}

/// Escapes `text` and breaks it at spaces.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in Printable(text).to_string().split(' ') {
        match lines.last_mut() {
            Some(line) if measure_text_width(line) + measure_text_width(word) < width => {
                line.extend([" ", word]);
            }
            _ => lines.push(cut(word, width)),
        }
    }
    lines
}

#[derive(Clone, Copy)]
pub enum Column {
    /// Cut, widest first, when the table does not fit.
    Text(&'static str),
    Number(&'static str),
}

pub struct Cell {
    text: String,
    style: Style,
}

impl Cell {
    pub fn styled(text: &str, style: Style) -> Self {
        let text = Printable(text).to_string();
        Self { text, style }
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::styled(text.as_ref(), Style::new())
    }
}

/// The heading's line, then one line for each row.
pub fn table<const N: usize>(
    columns: [Column; N],
    mut rows: Vec<[Cell; N]>,
    width: usize,
) -> Vec<String> {
    const NARROWEST: usize = 4;
    let heading =
        |(Column::Text(title) | Column::Number(title))| Cell::styled(title, Style::new().bold());
    rows.insert(0, columns.map(heading));
    let mut widths: [usize; N] = std::array::from_fn(|index| {
        let widths = rows.iter().map(|row| measure_text_width(&row[index].text));
        widths.max().unwrap_or(0)
    });
    let roomy = widths.iter().sum::<usize>() + 2 * (N - 1) <= width;
    let gap = if roomy { "  " } else { " " };
    while widths.iter().sum::<usize>() + gap.len() * (N - 1) > width {
        let texts = (0..N).filter(|index| matches!(columns[*index], Column::Text(_)));
        match texts.max_by_key(|index| widths[*index]) {
            Some(widest) if widths[widest] > NARROWEST => widths[widest] -= 1,
            _ => break,
        }
    }
    let line = |row: [Cell; N]| {
        let cells = row.iter().zip(columns).zip(widths);
        let cells = cells.map(|((cell, column), width)| {
            let alignment = match column {
                Column::Text(_) => Alignment::Left,
                Column::Number(_) => Alignment::Right,
            };
            let text = cell.style.apply_to(cut(&cell.text, width)).to_string();
            pad_str(&text, width, alignment, None).into_owned()
        });
        cut(cells.collect::<Vec<_>>().join(gap).trim_end(), width)
    };
    rows.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_ages_stay_short() {
        let sizes = [0, 999, 1000, 1536, 102_400, 5 << 30, u64::MAX].map(bytes);
        assert_eq!(
            sizes.join(","),
            "0 B,999 B,0.9 KiB,1.5 KiB,100 KiB,5.0 GiB,15.9 EiB"
        );
        assert_eq!(
            [59, 61, 3660, 90_000].map(age),
            ["59s", "1m01s", "1h01m", "1d01h"]
        );
    }

    #[test]
    fn wide_characters_line_up_and_the_widest_text_gives_way() {
        let columns = [Column::Text("NAME"), Column::Number("N")];
        let rows = vec![
            ["東京".into(), "100".into()],
            ["a\x1b[2Jlong-name".into(), "1".into()],
        ];
        let lines = table(columns, rows, 14);
        let lines: Vec<_> = lines
            .iter()
            .map(|it| console::strip_ansi_codes(it))
            .collect();
        assert_eq!(
            lines,
            ["NAME         N", "東京       100", "a\\u{1b}[2~   1"]
        );
    }
}
