//! Reads a header's name: which quota it belongs to, and which part of it it states.
//!
//! A name is `<provider>-ratelimit-<words>`. Each word is looked up in the dialect table, in any order;
//! the words that are left over are the unit.

use std::time::Duration;

use arrayvec::ArrayVec;

use super::dialects::{self, Field, Word};
use crate::id::{Id, Unit};

const MAX_NAME_LEN: usize = 128;

#[derive(Clone, Copy, Debug)]
pub(super) struct Name {
    /// Equal for the headers that describe one quota, or one list of quotas.
    pub family: Id,
    pub unit: Unit,
    pub window: Option<Duration>,
    /// `None` if the name leaves it to the value, as `RateLimit` does.
    pub field: Option<Field>,
    pub milliseconds: bool,
}

/// A quick test that passes every name that [`read`] accepts.
pub(super) fn may_state_a_quota(name: &str) -> bool {
    name.len() <= MAX_NAME_LEN && find_limit(name).is_some()
}

/// Finds `limit` by looking at every fifth byte, since this runs for each header of each response.
fn find_limit(name: &str) -> Option<usize> {
    let bytes = name.as_bytes();
    let at = |start: usize| bytes[start..].starts_with(b"limit").then_some(start);
    (4..bytes.len()).step_by(5).find_map(|probe| match bytes[probe] {
        b'l' => at(probe),
        b'i' => at(probe - 1).or_else(|| at(probe - 3)),
        b'm' => at(probe - 2),
        b't' => at(probe - 4),
        _ => None,
    })
}

pub(super) fn read(name: &str) -> Option<Name> {
    let (head, tail) = name.split_at(find_limit(name)? + "limit".len());
    if !(tail.is_empty() || tail.starts_with(['-', '_'])) {
        return None;
    }
    let mut words = Words::new(Id::of(head));
    match dialects::MARKERS.iter().find_map(|marker| head.strip_suffix(marker)) {
        Some("" | "x-") => {}
        Some(provider) => split(provider).for_each(|word| words.push_provider(word)),
        // Without the marker a window must be named, as in `X-DayLimit-Remaining`.
        None => {
            split(head.strip_suffix("limit")?).for_each(|word| words.push_provider(word));
            if !words.names_window {
                return None;
            }
        }
    }
    split(tail).for_each(|word| words.push(word));
    words.finish()
}

/// Reads a parameter's name, such as `remaining` or `user-hour-lim`.
pub(super) fn read_parameter(key: &str) -> Option<Name> {
    let mut words = Words::new(Id::EMPTY);
    split(key).for_each(|word| words.push(word));
    words.finish()
}

fn split(words: &str) -> impl Iterator<Item = &str> {
    words.split(['-', '_']).filter(|word| !word.is_empty())
}

struct Words<'a> {
    family: Id,
    field: Option<Field>,
    unit: ArrayVec<&'a str, 4>,
    count: Option<u32>,
    window: Option<Duration>,
    names_window: bool,
    milliseconds: bool,
    rejected: bool,
}

impl<'a> Words<'a> {
    fn new(family: Id) -> Self {
        Words {
            family,
            field: None,
            unit: ArrayVec::new(),
            count: None,
            window: None,
            names_window: false,
            milliseconds: false,
            rejected: false,
        }
    }

    /// Before the marker, unknown words name the provider and are already part of the family.
    fn push_provider(&mut self, word: &'a str) {
        let last = unglue(word).map_or(word, |(_, last)| last);
        match dialects::word(word).or_else(|| dialects::word(last)) {
            Some(Word::Window(window)) if last.len() > 1 => (self.window, self.names_window) = (window, true),
            Some(Word::Preview) => self.rejected = true,
            _ => {}
        }
    }

    fn push(&mut self, word: &'a str) {
        match dialects::word(word) {
            Some(Word::Field(field)) => self.push_field(field),
            Some(Word::Window(window)) => self.push_window(word, window),
            Some(Word::Milliseconds) => self.milliseconds = true,
            Some(Word::Owner) => self.family = self.family.and(word),
            Some(Word::Preview) => self.rejected = true,
            Some(Word::Filler) => {}
            None => match (word.parse(), unglue(word)) {
                (Ok(count), _) => self.count = Some(count),
                (_, Some((first, last))) => [first, last].into_iter().for_each(|word| self.push(word)),
                _ => self.rejected |= self.unit.try_push(word).is_err(),
            },
        }
    }

    fn push_field(&mut self, field: Field) {
        self.field = match (self.field, field) {
            // The vaguer word yields: `Limit-Remaining`, `Remaining-Count`, `Bucket-Remaining`.
            (None | Some(Field::Bucket), _) | (Some(Field::Reset), Field::ResetAfter) => Some(field),
            (Some(Field::Limit), field) if field != Field::Bucket => Some(field),
            (known, _) => known,
        };
    }

    fn push_window(&mut self, word: &str, window: Option<Duration>) {
        let is_time = matches!(self.field, Some(Field::Reset | Field::ResetAfter | Field::Window));
        if is_time && self.count.is_none() && word == "seconds" {
            return; // `Reset-Seconds` gives the value's unit, not a window.
        }
        let count = self.count.take().unwrap_or(1);
        self.window = window.and_then(|window| window.checked_mul(count));
        self.names_window = true;
        self.family = self.family.and(word).and_number(count.into());
    }

    fn finish(self) -> Option<Name> {
        let unit = if self.unit.is_empty() { Unit::REQUESTS } else { Unit::from_words(self.unit) };
        (!self.rejected).then(|| Name {
            family: self.family.and_id(unit.id()),
            unit,
            window: self.window,
            field: self.field,
            milliseconds: self.milliseconds,
        })
    }
}

/// Splits two words that are written as one: `userlimit`, `appmin`, `10s`.
fn unglue(word: &str) -> Option<(&str, &str)> {
    if word == "tokens" || word == "requests" {
        return None;
    }
    (1..word.len()).filter_map(|at| word.split_at_checked(at)).find(|(first, last)| {
        let is_count = first.bytes().all(|byte| byte.is_ascii_digit());
        match dialects::word(last) {
            Some(Word::Window(_)) => is_count || dialects::word(first) == Some(Word::Owner),
            Some(Word::Field(Field::Limit | Field::Remaining | Field::Reset)) => last.len() > 4,
            _ => false,
        }
    })
}
