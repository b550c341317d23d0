//! Reads the text of a robots.txt into what it asks of one crawler, in one pass.

use std::time::Duration;

use super::{
    agent::product_token,
    pattern::{Patterns, Target},
};
use crate::error::robots::Reason;

const MAX_CRAWL_DELAY: Duration = Duration::from_secs(3_600);
/// The most bytes that are searched for one URL. It lets 20,000 wildcard rules meet a URL of over 1 KB, and keeps a site from
/// stalling the thread with such a file and a far longer URL.
const MAX_WORK: usize = 100_000_000;

/// The default, with no rules, allows everything.
#[derive(Debug, Default)]
pub(super) struct Rules {
    allowed: Patterns,
    disallowed: Patterns,
    crawl_delay: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    UserAgent,
    Allow,
    Disallow,
    CrawlDelay,
}

/// The RFC asks for leniency, so common misspellings are read too.
const SPELLINGS: &[(&str, Key)] = &[
    ("user-agent", Key::UserAgent),
    ("user agent", Key::UserAgent),
    ("useragent", Key::UserAgent),
    ("allow", Key::Allow),
    ("disallow", Key::Disallow),
    ("disalow", Key::Disallow),
    ("dissallow", Key::Disallow),
    ("dissalow", Key::Disallow),
    ("diasllow", Key::Disallow),
    ("disallaw", Key::Disallow),
    ("crawl-delay", Key::CrawlDelay),
    ("crawl delay", Key::CrawlDelay),
    ("crawldelay", Key::CrawlDelay),
];

/// Whom a run of `User-agent` lines addresses, from the least particular to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Audience {
    #[default]
    Others,
    Everyone,
    Us,
}

/// The latest run of `User-agent` lines.
#[derive(Default)]
struct Group {
    audience: Audience,
    /// A line for this group has followed, so the next `User-agent` line begins another.
    is_closed: bool,
}

impl Group {
    fn add(&mut self, audience: Audience) {
        if self.is_closed {
            *self = Group::default();
        }
        self.audience = self.audience.max(audience);
    }
}

impl Rules {
    /// Joins the groups that name `token`, or if there are none, those for `*`.
    pub fn parse(text: &[u8], token: &str) -> Rules {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let (mut rules, mut closest) = (Rules::default(), None);
        // The RFC lets no line but a rule end a group. A `Crawl-delay` is still meant only for the agents just above it.
        let (mut group, mut delay_group) = (Group::default(), Group::default());
        let mut delay_before_groups = None;
        let lines = text.split(|byte| matches!(byte, b'\n' | b'\r'));
        for (key, value) in lines.filter_map(record) {
            let is_for_us = |group: &Group| {
                group.audience > Audience::Others && Some(group.audience) == closest
            };
            match key {
                Key::UserAgent => {
                    let audience = audience(value, token);
                    group.add(audience);
                    delay_group.add(audience);
                    if Some(audience) > closest {
                        closest = Some(audience);
                        rules = Rules::default();
                    }
                }
                Key::Allow if is_for_us(&group) => rules.allowed.push(value),
                Key::Disallow if is_for_us(&group) => rules.disallowed.push(value),
                Key::CrawlDelay if closest.is_none() => {
                    delay_before_groups = delay(value).max(delay_before_groups);
                }
                Key::CrawlDelay if is_for_us(&delay_group) => {
                    rules.crawl_delay = rules.crawl_delay.max(delay(value));
                }
                _ => {}
            }
            group.is_closed |= matches!(key, Key::Allow | Key::Disallow);
            delay_group.is_closed |= key != Key::UserAgent;
        }
        rules.crawl_delay = rules.crawl_delay.or(delay_before_groups);
        rules.allowed.shrink_to_fit();
        rules.disallowed.shrink_to_fit();
        rules
    }

    /// The longest matching rule decides, and of two equally long, `Allow`.
    pub fn check(&self, target: &Target) -> Result<(), Reason> {
        let work = self.allowed.work(target);
        if work.saturating_add(self.disallowed.work(target)) > MAX_WORK {
            return Err(Reason::UrlTooLong);
        }
        match self.disallowed.longest_match(target) {
            Some(length) if self.allowed.longest_match(target) < Some(length) => {
                Err(Reason::Disallowed)
            }
            _ => Ok(()),
        }
    }

    pub fn crawl_delay(&self) -> Duration {
        self.crawl_delay.unwrap_or_default()
    }
}

/// `None` unless the line has a key that we read. A space will do in place of the colon.
fn record(line: &[u8]) -> Option<(Key, &[u8])> {
    let line = line.split(|byte| *byte == b'#').next()?.trim_ascii_start();
    SPELLINGS.iter().find_map(|(spelling, key)| {
        let (start, rest) = line.split_at_checked(spelling.len())?;
        let after_space = rest.first()?.is_ascii_whitespace().then_some(rest);
        let value = rest.trim_ascii_start().strip_prefix(b":").or(after_space)?;
        let is_key = start.eq_ignore_ascii_case(spelling.as_bytes());
        is_key.then(|| (*key, value.trim_ascii()))
    })
}

/// Some sites list several agents on one line, with commas between them.
fn audience(value: &[u8], token: &str) -> Audience {
    let of_one = |agent| match product_token(agent) {
        Some("*") => Audience::Everyone,
        Some(name) if name.trim_end_matches('*').eq_ignore_ascii_case(token) => Audience::Us,
        _ => Audience::Others,
    };
    let line = String::from_utf8_lossy(value);
    line.split(',')
        .map(of_one)
        .fold(of_one(&line), Audience::max)
}

/// Seconds, as in `10`, `7.5`, `7,5` or `10 sec`.
fn delay(value: &[u8]) -> Option<Duration> {
    let text = str::from_utf8(value).ok()?.to_lowercase().replace(',', ".");
    let seconds: f64 = text.split('s').next()?.trim().parse().ok()?;
    (seconds >= 0.0).then(|| Duration::from_secs_f64(seconds.min(MAX_CRAWL_DELAY.as_secs_f64())))
}
