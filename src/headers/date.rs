//! Reads dates: HTTP's three forms, the near misses that servers send, and RFC 3339.

use std::{
    cell::Cell,
    time::{Duration, UNIX_EPOCH},
};

use http::HeaderValue;
use jiff::{Timestamp, civil, tz::Offset};

const MONTHS: [&str; 12] = [
    "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
];

/// As [`parse`], for the `Date` header. That changes once a second, so each thread remembers the last.
pub(super) fn parse_header(value: &HeaderValue) -> Option<Duration> {
    const USUAL_LEN: usize = "Sun, 06 Nov 1994 08:49:37 GMT".len();
    thread_local! {
        static LAST: Cell<([u8; USUAL_LEN], Option<Duration>)> = const { Cell::new(([0; USUAL_LEN], None)) };
    }
    let read = || super::text(value).and_then(parse);
    let Ok(bytes) = <[u8; USUAL_LEN]>::try_from(value.as_bytes()) else {
        return read();
    };
    if LAST.get().0 != bytes {
        LAST.set((bytes, read()));
    }
    LAST.get().1
}

/// The time since the Unix epoch. Dates before it are zero.
pub(super) fn parse(text: &str) -> Option<Duration> {
    if let Ok(time) = httpdate::parse_http_date(text) {
        return time.duration_since(UNIX_EPOCH).ok();
    }
    let text = &*super::value::lower_case(text)?;
    let time = text
        .parse()
        .ok()
        .or_else(|| without_zone(text))
        .or_else(|| near_miss(text))?;
    Some(time.as_duration().try_into().unwrap_or(Duration::ZERO))
}

/// `2026-03-26T16:00:00` or `2026-03-26 16:00:00 UTC`.
fn without_zone(text: &str) -> Option<Timestamp> {
    let text = text.trim_end_matches(|letter| "utcgm ".contains(letter));
    Offset::UTC
        .to_timestamp(text.contains(':').then(|| text.parse().ok())??)
        .ok()
}

/// An HTTP date in any letter case and spacing, with any weekday or none, in UTC or at an offset.
fn near_miss(text: &str) -> Option<Timestamp> {
    let (mut day, mut month, mut year, mut time, mut offset) =
        (None, None, None, None, Offset::UTC);
    for word in text.split([' ', '\t', ',']).filter(|word| !word.is_empty()) {
        if time.is_none() && word.contains(':') {
            time = Some(time_of_day(word)?);
        } else if let Some(zone) = time.and(zone(word)) {
            offset = zone;
        } else {
            for part in word.split('-') {
                match (part.parse::<i16>(), month_number(part)) {
                    (Ok(number), _) if day.is_none() => day = Some(i8::try_from(number).ok()?),
                    (Ok(number), _) if year.is_none() => year = Some(number),
                    (_, Some(number)) => month = Some(number),
                    (Err(_), _) if day.is_none() && month.is_none() => {} // The weekday.
                    _ => return None,
                }
            }
        }
    }
    let year = match year? {
        year @ 0..70 => year + 2000,
        year @ 70..100 => year + 1900,
        year => year,
    };
    offset
        .to_timestamp(
            civil::Date::new(year, month?, day?)
                .ok()?
                .to_datetime(time?),
        )
        .ok()
}

fn time_of_day(word: &str) -> Option<civil::Time> {
    word.parse()
        .ok()
        .or_else(|| civil::Time::strptime("%H:%M:%S", word).ok())
}

fn month_number(word: &str) -> Option<i8> {
    let start = word.get(..3)?;
    (1..)
        .zip(MONTHS)
        .find(|(_, month)| *month == start)
        .map(|(number, _)| number)
}

/// `GMT`, `UTC`, `+0200` or `GMT+02:00`. Other names are ambiguous, and so are not read.
fn zone(word: &str) -> Option<Offset> {
    let (name, shift) = word.split_at(word.find(['+', '-']).unwrap_or(word.len()));
    ["", "gmt", "utc", "ut", "z"]
        .contains(&name)
        .then_some(())?;
    if shift.is_empty() {
        return Some(Offset::UTC);
    }
    ["%z", "%:z"]
        .iter()
        .find_map(|format| jiff::fmt::strtime::parse(format, shift).ok()?.offset())
}
