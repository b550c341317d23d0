//! The plain data that passes between a host's rules and those who ask them: calls, answers, waits and charges.

mod answer;
mod backoff;
mod call;
mod charge;
mod context;
mod draw;
mod estimate;
mod news;
mod part;
mod permit;
mod quota_view;
mod route;
mod rules;
pub(crate) mod snapshot;
mod terms;
mod timing;
mod wait;

pub(crate) use self::{
    answer::{Answer, AnswerKind, Dated, Ending},
    backoff::{backoff_after_error, check_pause, hold_length, with_jitter},
    call::{AverageCost, Call, Costs, Form, History, cost_in},
    charge::{Basis, Charge, Payer, Spent, Witness},
    context::{Context, Observation, Peers},
    draw::{Counter, Draw},
    estimate::{Ahead, Backlog, Estimate, further_rounds},
    news::{Intake, News, QuotaNews, Stated},
    part::{Need, Part, Take},
    permit::Permit,
    quota_view::QuotaView,
    route::{ALL_ROUTES, Owner, Route},
    rules::{Rules, WrittenLimit},
    terms::{Kind, Terms},
    timing::Timing,
    wait::{Claimed, Claims, Denial, Grounds, NO_CLAIM, WHOLE_HOST, Wait},
};
pub use self::{
    rules::{HoldCovers, Pacing},
    wait::Reason,
};
