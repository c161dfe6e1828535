//! Measured figures, in the form that the docs use.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::shell;

pub struct Report {
    /// The page under `docs/`, without its extension. The picture has the same name.
    pub page: &'static str,
    pub markdown: String,
    pub picture: Svg,
}

impl Report {
    /// Prints it and saves it under `target/reports`. With `into_docs`, it also replaces the
    /// measured part of its page.
    pub fn publish(&self, into_docs: bool) -> Result<()> {
        let Self { page, markdown, .. } = self;
        println!("\n{markdown}");
        let section = format!("{markdown}\n![The same run as a picture]({page}.svg)\n");
        let reports = reports()?;
        fs::write(reports.join(format!("{page}.md")), &section)?;
        fs::write(reports.join(format!("{page}.svg")), self.picture.text())?;
        eprintln!("xtask: saved as {}/{page}.{{md,svg}}", reports.display());
        if into_docs {
            let path = rewrite(page, BEGIN, &section)?;
            fs::write(path.with_extension("svg"), self.picture.text())?;
        }
        Ok(())
    }
}

/// A further measured part of a page, which can be rewritten alone.
pub struct Section {
    pub page: &'static str,
    pub name: &'static str,
    pub markdown: String,
}

impl Section {
    /// As [`Report::publish`].
    pub fn publish(&self, into_docs: bool) -> Result<()> {
        let (name, markdown) = (self.name, &self.markdown);
        println!("\n{markdown}");
        let saved = reports()?.join(format!("{name}.md"));
        fs::write(&saved, markdown)?;
        eprintln!("xtask: saved as {}", saved.display());
        if into_docs {
            let begin = format!("<!-- measured, {name}: written by cargo xtask -->");
            rewrite(self.page, &begin, markdown)?;
        }
        Ok(())
    }
}

fn reports() -> Result<PathBuf> {
    let folder = shell::target_dir().join("reports");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Replaces the part of a page that follows the marker `begin`. Returns the page's path.
fn rewrite(page: &str, begin: &str, section: &str) -> Result<PathBuf> {
    let path = shell::root().join(format!("docs/{page}.md"));
    let spliced = splice(&fs::read_to_string(&path)?, begin, section)
        .with_context(|| format!("{} has no {begin:?} and {END:?}", path.display()))?;
    fs::write(&path, spliced)?;
    Ok(path)
}

/// The command and the machine, as a sentence.
pub fn provenance() -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let processors = read("/proc/cpuinfo");
    let mut models = processors
        .lines()
        .filter_map(|line| line.strip_prefix("model name"));
    let model = models.next().unwrap_or(std::env::consts::ARCH);
    let release = read("/proc/sys/kernel/osrelease");
    // A path says nothing to a reader.
    let words = std::env::args().skip(1);
    let words = words.map(|word| {
        if word.contains('/') {
            "FILE".to_owned()
        } else {
            word
        }
    });
    format!(
        "Measured by `cargo xtask {}` on {} cores ({}), Linux {}.",
        words.collect::<Vec<_>>().join(" "),
        std::thread::available_parallelism().map_or(1, usize::from),
        model.trim_start_matches([':', ' ', '\t']),
        release.trim().split('-').next().unwrap_or_default(),
    )
}

/// Three significant digits, and never fewer than the whole part has.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value.abs() < bound);
    format!("{value:.*}", decimals.count())
}

#[expect(clippy::cast_precision_loss, reason = "figures have three digits")]
pub fn real(count: impl TryInto<u64>) -> f64 {
    count.try_into().map_or(f64::NAN, |count| count as f64)
}

pub struct Svg {
    size: (f64, f64),
    body: String,
}

impl Svg {
    pub fn new(width: f64, height: f64) -> Self {
        let (size, body) = ((width, height), String::new());
        Self { size, body }
    }

    /// `anchor` is `start`, `middle` or `end`.
    pub fn label(&mut self, (x, y): (f64, f64), anchor: &str, text: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        let place = format!(r#"x="{x:.0}" y="{y:.0}" text-anchor="{anchor}""#);
        let _ = writeln!(self.body, "<text {place}>{text}</text>");
    }

    pub fn bar(&mut self, (x, y): (f64, f64), (width, height): (f64, f64), colour: &str) {
        let place = format!(r#"x="{x:.0}" y="{y:.0}" width="{width:.1}" height="{height:.0}""#);
        let _ = writeln!(self.body, r#"<rect {place} fill="{colour}"/>"#);
    }

    pub fn line(&mut self, points: impl IntoIterator<Item = (f64, f64)>, colour: &str) {
        let points = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}"));
        let points = points.collect::<Vec<_>>().join(" ");
        let _ = writeln!(
            self.body,
            r#"<polyline points="{points}" fill="none" stroke="{colour}"/>"#
        );
    }

    fn text(&self) -> String {
        let Self {
            size: (width, height),
            body,
        } = self;
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
             font-family=\"sans-serif\" font-size=\"12\">\n\
             <rect width=\"{width}\" height=\"{height}\" fill=\"white\"/>\n{body}</svg>\n"
        )
    }
}

fn splice(page: &str, begin: &str, section: &str) -> Option<String> {
    let (before, rest) = page.split_once(begin)?;
    let (_, after) = rest.split_once(END)?;
    Some(format!("{before}{begin}\n{section}{END}{after}"))
}

const BEGIN: &str = "<!-- measured: written by cargo xtask -->";
const END: &str = "<!-- end of measured -->";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_measured_part_of_a_page_is_replaced() {
        let page = |section| format!("intro\n{BEGIN}\n{section}{END}\nmethod\n");
        assert_eq!(splice(&page("old\n"), BEGIN, "new\n"), Some(page("new\n")));
        assert_eq!(splice("no markers", BEGIN, "new\n"), None);
    }

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!([1.234, 12.34, 1234.4].map(figure), ["1.23", "12.3", "1234"]);
    }
}
