//! What became of each URL: progress while the crawl runs, and the closing report.

use std::{
    cell::OnceCell,
    collections::BTreeMap,
    error::Error,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use http::{Response, StatusCode, Uri};
use tower_pace::{Outcome, RateLimitLayer, robots::RobotsError};

const MAX_PROGRESS_LINES: usize = 20;
const LABELS: [&str; 6] = [
    "fetched",
    "rate limited",
    "not found",
    "disallowed",
    "failed",
    "not tried",
];

#[derive(Debug, PartialEq)]
pub enum Fate {
    Fetched,
    RateLimited(String),
    NotFound,
    Disallowed,
    Failed(String),
}

impl Fate {
    pub fn of_response<B>(response: &Response<B>) -> Fate {
        let status = response.status();
        match response
            .extensions()
            .get::<Outcome>()
            .filter(|outcome| outcome.is_rate_limited())
        {
            Some(outcome) => {
                Fate::RateLimited(format!("{status} on attempt {}", outcome.attempts()))
            }
            None if status.is_success() => Fate::Fetched,
            None if matches!(status, StatusCode::NOT_FOUND | StatusCode::GONE) => Fate::NotFound,
            None => Fate::Failed(status.to_string()),
        }
    }

    pub fn of_error(error: &(dyn Error + 'static)) -> Fate {
        let causes =
            std::iter::successors(Some(error), |&error| error.source()).map(ToString::to_string);
        match (
            error.downcast_ref::<RobotsError>(),
            tower_pace::Error::find(error),
        ) {
            (Some(robots), _) if robots.is_disallowed() => Fate::Disallowed,
            (_, Some(limited)) => Fate::RateLimited(limited.to_string()),
            (Some(robots), _) if robots.is_rate_limited() => {
                Fate::RateLimited("its robots.txt was refused".into())
            }
            _ => Fate::Failed(causes.collect::<Vec<_>>().join(": ")),
        }
    }
}

pub struct Page {
    pub url: Uri,
    fate: OnceCell<Fate>,
}

impl Page {
    pub fn settle(&self, fate: Fate) {
        self.fate.get_or_init(|| fate);
    }

    /// Its position in `LABELS`, and why.
    fn label(&self) -> (usize, &str) {
        match self.fate.get() {
            Some(Fate::Fetched) => (0, ""),
            Some(Fate::RateLimited(why)) => (1, why),
            Some(Fate::NotFound) => (2, ""),
            Some(Fate::Disallowed) => (3, ""),
            Some(Fate::Failed(why)) => (4, why),
            None => (5, ""),
        }
    }
}

pub struct Report {
    hosts: BTreeMap<String, Vec<Page>>,
    pace: RateLimitLayer,
}

impl Report {
    pub fn new(urls: Vec<Uri>, pace: RateLimitLayer) -> Report {
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for url in urls {
            let host = url.authority().map(ToString::to_string).unwrap_or_default();
            hosts.entry(host).or_default().push(Page {
                url,
                fate: OnceCell::new(),
            });
        }
        Report { hosts, pace }
    }

    pub fn hosts(&self) -> impl Iterator<Item = &[Page]> {
        self.hosts.values().map(Vec::as_slice)
    }

    /// Shows a line for each unfinished host, redrawn in place on a terminal. It ends only if stderr closes.
    pub async fn show_progress(&self) -> io::Result<()> {
        let is_terminal = io::stderr().is_terminal();
        let mut drawn = 0;
        loop {
            tokio::time::sleep(Duration::from_millis(if is_terminal { 250 } else { 5_000 })).await;
            let lines: Vec<_> = self
                .hosts
                .iter()
                .filter_map(|(host, pages)| self.progress(host, pages))
                .take(MAX_PROGRESS_LINES)
                .collect();
            let erase = if is_terminal && drawn > 0 {
                format!("\x1b[{drawn}A\x1b[J")
            } else {
                String::new()
            };
            write!(io::stderr(), "{erase}{}", lines.concat())?;
            drawn = lines.len();
        }
    }

    fn progress(&self, host: &str, pages: &[Page]) -> Option<String> {
        let status = self.pace.status(host)?;
        let done = pages
            .iter()
            .filter(|page| page.fate.get().is_some())
            .count();
        let pace = status.pace().map_or("by its budget".into(), |gap| {
            format!("{:.1} s", gap.as_secs_f64())
        });
        let held = status.held_for().map_or(String::new(), |left| {
            format!(", held for {:.0} s", left.as_secs_f64().ceil())
        });
        (done < pages.len()).then(|| {
            format!(
                "{host:<28.28} {done}/{} done, pace {pace}{held}\n",
                pages.len()
            )
        })
    }

    /// Returns whether every page was fetched.
    pub fn print(&self) -> io::Result<bool> {
        let (mut out, mut counts) = (io::stdout().lock(), [0; LABELS.len()]);
        for page in self.hosts().flatten() {
            let (label, why) = page.label();
            counts[label] += 1;
            let why = if why.is_empty() {
                String::new()
            } else {
                format!("  ({})", why.replace(char::is_control, " "))
            };
            writeln!(out, "{:<13}{}{why}", LABELS[label], page.url)?;
        }
        let shown = counts
            .iter()
            .zip(LABELS)
            .filter(|(count, label)| **count > 0 || *label != "not tried");
        writeln!(
            out,
            "\n{}",
            shown
                .map(|(count, label)| format!("{count} {label}"))
                .collect::<Vec<_>>()
                .join(", ")
        )?;
        Ok(counts[1..].iter().all(|count| *count == 0))
    }
}
