//! The samples in tests/formats must open whole in every later release.

use std::time::Duration;

use super::*;
use crate::{
    model::{Call, Intake, Part, Route, Rules, WrittenLimit},
    pacer::State,
    store::redis::{format1, format1::tests::*, protocol::board::Board},
};

/// The busy sample of format 1, with the worker of the next sample on its board.
const SUMMARY: &[u8] = include_bytes!("../../../../tests/formats/redis-2-summary.bin");
/// The entry of a worker that has had one answer, and bids for three more calls.
const ENTRY: &[u8] = include_bytes!("../../../../tests/formats/redis-2-entry.bin");
const ENTRY_STAMP: Time = Time::from_micros(1_800_017_734_142_522);
/// Field 99, holding the number 1.
const UNKNOWN_FIELD: &[u8] = &[0x98, 0x06, 0x01];

fn rules() -> Rules {
    let limit = WrittenLimit::new(crate::headers::Unit::REQUESTS, 10, Duration::from_secs(60));
    Rules {
        limits: vec![limit],
        ..Rules::default()
    }
}

fn worker() -> State {
    let mut state = State::new(0);
    state.join_fleet();
    state
}

fn take_in(state: &mut State, snapshot: &Snapshot, now: Time) {
    state.take_in_spending(snapshot, None, Intake::Merge, |_| 0, now);
    state.take_in(snapshot, |_| 0, &rules(), now);
}

/// Takes in an entry as a worker does. Returns whether its bid won.
fn hear(state: &mut State, board: &mut Board, entry: &Entry) -> bool {
    board.advance(ENTRY_STAMP);
    if let Some(news) = &entry.news {
        state.hear_spending(news, ENTRY_STAMP);
        state.hear(news, |key| board.total(key), &rules(), ENTRY_STAMP);
    }
    let has_won = board.apply(entry);
    if let Some(bid) = entry.bid.as_ref().filter(|_| has_won) {
        let takes: Vec<_> = bid.lots.iter().map(|lot| lot.take).collect();
        state.hear_bid(&takes, 0, &rules(), ENTRY_STAMP);
    }
    let in_flight = board.others_in_flight(0, ENTRY_STAMP);
    state.set_others(
        in_flight,
        &board.others_charges(0, ENTRY_STAMP),
        ENTRY_STAMP,
    );
    has_won
}

#[test]
fn a_state_of_format_1_passes_whole_through_a_worker_on_another_clock() {
    let (mut state, skew) = (worker(), 3_600_000_000);
    let snapshot = on_our_clock(format1::decode(BUSY).unwrap(), skew);
    take_in(&mut state, &snapshot, WRITTEN_AT.shifted(-skew));
    let summary = Summary {
        board: Board::default(),
        snapshot: state.snapshot(&rules()),
        reset: 0,
        includes: (0, 0),
    };
    let stored = decode_summary(&encode_summary(summary, skew), 0).unwrap();
    assert_is_the_busy_sample(&stored.snapshot);
}

#[test]
fn the_sample_summary_opens_whole_and_unknown_fields_are_skipped() {
    for extra in [&[], UNKNOWN_FIELD] {
        let Summary {
            board, snapshot, ..
        } = decode_summary(&[SUMMARY, extra].concat(), 0).unwrap();
        assert_is_the_busy_sample(&snapshot);
        assert_eq!(
            (
                board.others_in_flight(0, ENTRY_STAMP),
                board.total(Part::Host.key())
            ),
            (3, 3)
        );
    }
}

#[test]
fn the_sample_entry_opens_whole_and_unknown_fields_are_skipped() {
    for extra in [&[], UNKNOWN_FIELD] {
        let entry = decode_entry(&[ENTRY, extra].concat(), ENTRY_STAMP, 0).unwrap();
        let (mut state, mut board) = (worker(), Board::default());
        assert!(hear(&mut state, &mut board, &entry));
        let quotas = state
            .quotas(&rules(), ENTRY_STAMP)
            .map(|quota| (quota.limit, quota.credit))
            .collect::<Vec<_>>();
        // The host stated 99 left of 100. The written limit has the answered call and the three that were won.
        assert_eq!(quotas, [(Some(100), 96), (Some(10), 6)]);
        assert!(!state.is_scouting() && board.others_in_flight(0, ENTRY_STAMP) == 3);
    }
}

#[test]
fn an_entry_from_another_clock_is_moved_to_its_stamp() {
    let hour = Duration::from_secs(3_600);
    let expected = |stamp| {
        decode_entry(ENTRY, stamp, 0)
            .unwrap()
            .presence
            .unwrap()
            .expected
            - stamp
    };
    assert_eq!(expected(ENTRY_STAMP + hour), expected(ENTRY_STAMP - hour));
}

#[test]
fn damaged_bytes_never_panic() {
    let (mut rng, mut opened) = (fastrand::Rng::with_seed(1), 0);
    let mut damaged = |sample: &[u8]| {
        let mut bytes = sample.to_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = if rng.bool() {
                rng.u8(..)
            } else {
                bytes[at] | 0x7f
            };
        }
        bytes
    };
    for _ in 0..4_000 {
        let (mut state, mut board) = (worker(), Board::default());
        if let Some(summary) = decode_summary(&damaged(SUMMARY), 0) {
            take_in(&mut state, &summary.snapshot, ENTRY_STAMP);
            board = summary.board;
        }
        let Some(entry) = decode_entry(&damaged(ENTRY), ENTRY_STAMP, 0) else {
            continue;
        };
        opened += 1;
        hear(&mut state, &mut board, &entry);
        let call = Call {
            accounts: [Some(rules().limits[0].id)].into_iter().collect(),
            ..Call::on(Route::of_path("GET", "/"))
        };
        if state.check(&call, &rules(), ENTRY_STAMP).is_ok() {
            state.needs(&call, &rules(), ENTRY_STAMP);
            state.on_send(&call, &rules(), ENTRY_STAMP);
        }
    }
    assert!(opened > 1_000);
}

#[test]
fn the_docs_list_every_field_with_its_number_and_type() {
    let docs = include_str!("../../../../docs/redis-format.md");
    let sources = [
        include_str!("entry.rs"),
        include_str!("summary.rs"),
        include_str!("facts.rs"),
        include_str!("guesses.rs"),
    ];
    let source = sources.concat();
    let (mut lines, mut section, mut fields) = (source.lines().map(str::trim), "", 0);
    while let Some(line) = lines.next() {
        if let Some((_, name)) = line.split_once("struct ").filter(|_| line.ends_with('{')) {
            let heading = format!("### {}\n", name.trim_end_matches(" {"));
            let (_, rest) = docs.split_once(&heading).expect(&heading);
            section = rest.split("\n#").next().unwrap();
        } else if let Some(attribute) = line.strip_prefix("#[prost(") {
            let (kind, number) = (
                attribute.split(',').next().unwrap(),
                attribute.split('"').nth(1).unwrap(),
            );
            let (name, held) = lines
                .next()
                .unwrap()
                .trim_end_matches([',', '>'])
                .split_once(": ")
                .unwrap();
            let kind = if kind == "message" {
                held.rsplit('<').next().unwrap()
            } else {
                kind
            };
            let label = ["repeated", "optional"]
                .into_iter()
                .find(|label| attribute.contains(label));
            let kind = label.map_or(kind.to_owned(), |label| format!("{label} {kind}"));
            let row = format!("| {number} | `{name}` | {kind} |");
            assert!(section.contains(&row), "{row}");
            fields += 1;
        }
    }
    let is_field = |line: &&str| line.starts_with("| ") && line.as_bytes()[2].is_ascii_digit();
    assert_eq!(docs.lines().filter(is_field).count(), fields);
}
