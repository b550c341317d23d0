//! A site's failures, which say when it is in trouble and when it is given up.

use std::collections::BTreeMap;

use crate::{base::Id, model::Permit};

/// At the longest gap this many failures take over two minutes, which outlasts a site's restart.
const GIVE_UP_FAILURES: u32 = 20;
/// Past this many failing members of a group, one of them starts afresh.
const MAX_FAILING_MEMBERS: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub(super) struct Failures {
    /// Which of the last eight attempts failed, one bit each.
    recent: u8,
    /// Failures since the last sound answer. Calls that were in flight together count once, and so do the retries of one.
    in_a_row: u32,
    /// The same for each member of a group, since one can be down alone. A host that is no group is its own member, `None`.
    by_member: BTreeMap<Option<Id>, u32>,
    /// The host's next sequence number when the last failure was counted. Calls with a lower one were in flight together with
    /// that call.
    counted_through: u64,
}

impl Failures {
    pub fn are_more_than_one_page(&self) -> bool {
        self.in_a_row > 1
    }

    pub fn has_given_up(&self, member: Option<Id>) -> bool {
        self.by_member.get(&member) >= Some(&GIVE_UP_FAILURES)
    }

    fn count_against(&mut self, member: Option<Id>) {
        if self.by_member.len() >= MAX_FAILING_MEMBERS && !self.by_member.contains_key(&member) {
            self.by_member.pop_first();
        }
        let failures = self.by_member.entry(member).or_default();
        *failures = failures.saturating_add(1);
    }

    /// This call goes although the site has long been silent, which counts as one failure for all that are in flight.
    pub fn on_silence(&mut self, permit: &Permit) {
        self.in_a_row = self.in_a_row.saturating_add(1);
        self.count_against(permit.member);
        self.counted_through = permit.seq;
    }

    /// Any answer but a refusal or a 5xx.
    pub fn on_sound_answer(&mut self, member: Option<Id>) {
        self.by_member.remove(&member);
        self.recent <<= 1;
        self.in_a_row = 0;
    }

    /// A 5xx, a lost connection or a timeout. Returns whether the site is in trouble: one failure is only a broken page, but a
    /// second soon after is more.
    pub fn on_failure(&mut self, permit: &Permit, next_seq: u64) -> bool {
        if permit.seq < self.counted_through {
            return false;
        }
        self.counted_through = next_seq;
        let is_same_page = permit.has_failed_before && self.in_a_row <= 1;
        let is_same_member = self.by_member.contains_key(&permit.member) && self.in_a_row == 0;
        if !permit.has_failed_before {
            self.count_against(permit.member);
        }
        // What is known to be broken, while the rest answers, says nothing more about the whole.
        if is_same_page || is_same_member {
            return false;
        }
        let is_in_trouble = self.recent != 0;
        self.recent = self.recent << 1 | 1;
        self.in_a_row = self
            .in_a_row
            .saturating_add((!permit.has_failed_before).into());
        is_in_trouble
    }
}
