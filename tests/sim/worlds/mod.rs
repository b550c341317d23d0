//! Generated providers, each run with the layer and with a client that only honours `Retry-After`.
//!
//! A job is *harmed* if with the layer it takes over 1.25 times as long as with the other client, plus 30 s.
//! Time under a hold that a 429 asked for is not counted against the layer; the refusal is. The other client
//! never gives up, so that both do the same work.
//!
//! Jobs that draw on one quota at the same time are *rivals*: what one gains the others lose. The layer serves
//! them in turn, and without it the quick and the cheap win. So harm is also measured with each job allowed the
//! time that its slowest rival took.

mod generate;
mod provider;

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::future::join_all;
use http::Request;
use tokio::{task::JoinSet, time::sleep};
use tower::{Layer, service_fn};
use tower_pace::{Pacing, Policy, RateLimitLayer, Tenant};

pub use self::generate::World;
use self::{
    generate::{Job, Kind},
    provider::{Call, Provider, Record},
};
use super::{honouring_retry_after, on_all_cores, on_virtual_time};

const ALLOWED_RATIO: f64 = 1.25;
const ALLOWED_SECONDS: f64 = 30.0;

/// How jobs that compete for a quota are compared.
#[derive(Clone, Copy, Debug)]
pub enum Rivals {
    Apart,
    Together,
}

/// Whether the layer is told which job each call belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tenants {
    OneForEachJob,
    None,
}

/// One client's run of a world.
#[derive(Debug)]
pub struct Run {
    /// When each job began and ended, in seconds.
    pub jobs: Vec<Range<f64>>,
    pub lost: u64,
    pub record: Record,
}

/// Both clients' runs of a world.
#[derive(Debug)]
pub struct Comparison {
    pub world: World,
    pub paced: Run,
    pub plain: Run,
    tenants: Tenants,
}

impl Comparison {
    pub fn of(seed: u64, tenants: Tenants) -> Comparison {
        Comparison::under(seed, tenants, Policy::new())
    }

    fn under(seed: u64, tenants: Tenants, policy: Policy) -> Comparison {
        let world = World::new(seed);
        let paced = on_virtual_time(seed, async {
            run(
                &world,
                Some(RateLimitLayer::builder().policy(policy).build()),
                tenants,
            )
            .await
        });
        let plain = on_virtual_time(seed, run(&world, None, tenants));
        Comparison {
            world,
            paced,
            plain,
            tenants,
        }
    }

    pub fn of_all(seeds: Range<u64>, tenants: Tenants) -> Vec<Comparison> {
        let mut all = on_all_cores(&seeds.collect::<Vec<_>>(), |seed| {
            Comparison::of(*seed, tenants)
        });
        all.sort_by_key(|comparison| comparison.world.seed);
        all
    }

    /// The seconds by which each job passed the time allowed to it. Only a positive figure is harm.
    pub fn excess(&self, rivals: Rivals) -> impl Iterator<Item = f64> {
        (0..self.paced.jobs.len()).map(move |job| {
            let (paced, plain) = (&self.paced.jobs[job], &self.plain.jobs[job]);
            let taken = paced.end - paced.start - time_held(&self.paced.record.holds, paced);
            let plain_end = match rivals {
                Rivals::Apart => plain.end,
                Rivals::Together => self
                    .rivals_of(job)
                    .map(|rival| self.plain.jobs[rival].end)
                    .fold(plain.end, f64::max),
            };
            taken - (plain_end - plain.start) * ALLOWED_RATIO - ALLOWED_SECONDS
        })
    }

    /// The jobs that drew on this one's quota while it ran without the layer.
    fn rivals_of(&self, job: usize) -> impl Iterator<Item = usize> {
        let quota = |job: usize| self.world.routes[self.world.jobs[job].route].quota;
        let spans = &self.plain.jobs;
        let overlaps = move |other: usize| {
            spans[other].start < spans[job].end && spans[job].start < spans[other].end
        };
        (0..spans.len()).filter(move |other| {
            quota(job).is_some() && quota(*other) == quota(job) && overlaps(*other)
        })
    }

    pub fn harm(&self, rivals: Rivals) -> f64 {
        self.excess(rivals).fold(0.0, f64::max)
    }

    /// Whether the world is harmed, and would not be if the end of a quota were never spread.
    pub fn is_harmed_by_spreading(&self) -> bool {
        let unspread = || {
            Comparison::under(
                self.world.seed,
                self.tenants,
                Policy::new().pacing(Pacing::Burst),
            )
        };
        self.harm(Rivals::Apart) > 0.0 && unspread().harm(Rivals::Apart) == 0.0
    }

    pub fn calls(&self) -> u64 {
        self.world.jobs.iter().map(|job| job.calls).sum()
    }
}

/// How the layer did over many worlds.
#[derive(Debug, Default)]
pub struct Totals {
    pub worlds: usize,
    pub harmed: usize,
    pub worst_harm: f64,
    /// The same two figures with rivals taken together.
    pub harmed_together: usize,
    pub worst_harm_together: f64,
    pub calls: u64,
    pub lost: u64,
    /// 429s that a client could have avoided, with the layer and without: those for a quota or a cap.
    pub refused: u64,
    pub refused_without: u64,
}

impl Totals {
    pub fn of<'a>(comparisons: impl IntoIterator<Item = &'a Comparison>) -> Totals {
        let avoidable = |run: &Run| run.record.over_quota + run.record.over_cap;
        let mut totals = Totals::default();
        for comparison in comparisons {
            totals.worlds += 1;
            let [apart, together] =
                [Rivals::Apart, Rivals::Together].map(|rivals| comparison.harm(rivals));
            totals.harmed += usize::from(apart > 0.0);
            totals.worst_harm = totals.worst_harm.max(apart);
            totals.harmed_together += usize::from(together > 0.0);
            totals.worst_harm_together = totals.worst_harm_together.max(together);
            totals.calls += comparison.calls();
            totals.lost += comparison.paced.lost;
            totals.refused += avoidable(&comparison.paced);
            totals.refused_without += avoidable(&comparison.plain);
        }
        totals
    }

    pub fn percent_of_worlds(&self, count: usize) -> f64 {
        100.0 * count as f64 / self.worlds as f64
    }

    pub fn percent_of_calls(&self, count: u64) -> f64 {
        100.0 * count as f64 / self.calls as f64
    }
}

/// How much of `span` lies under at least one of `holds`, which are in order of their start.
fn time_held(holds: &[Range<f64>], span: &Range<f64>) -> f64 {
    let (mut total, mut counted_until) = (0.0, span.start);
    for hold in holds {
        let end = hold.end.min(span.end);
        total += (end - hold.start.max(counted_until)).max(0.0);
        counted_until = counted_until.max(end);
    }
    total
}

async fn run(world: &World, layer: Option<RateLimitLayer>, tenants: Tenants) -> Run {
    let provider = Provider::new(world.clone());
    let jobs = (0..).zip(&world.jobs).map(|(number, job): (u64, _)| {
        let layer = layer.as_ref().map(|layer| match tenants {
            Tenants::OneForEachJob => layer.with_tenant(Tenant::new(number.to_string())),
            Tenants::None => layer.clone(),
        });
        work(number, *job, &provider, layer)
    });
    let (jobs, lost): (Vec<_>, Vec<_>) = join_all(jobs).await.into_iter().unzip();
    Run {
        jobs,
        lost: lost.into_iter().sum(),
        record: provider.record(),
    }
}

/// Returns when the job began and ended, and how many calls it lost.
async fn work(
    number: u64,
    job: Job,
    provider: &Arc<Provider>,
    layer: Option<RateLimitLayer>,
) -> (Range<f64>, u64) {
    sleep(Duration::from_secs_f64(job.start)).await;
    let (start, next, mut callers) = (
        provider.elapsed(),
        Arc::new(AtomicU64::new(0)),
        JoinSet::new(),
    );
    for _ in 0..job.callers {
        let (next, provider, layer) = (next.clone(), provider.clone(), layer.clone());
        callers.spawn(async move {
            let mut lost = 0;
            while let Some(index) =
                Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < job.calls)
            {
                let seed = provider.world.seed << 24 ^ number << 20 ^ index;
                let call = Call {
                    route: job.route,
                    id: 1_000 + index % job.ids,
                    seed,
                };
                lost += u64::from(!send(call, &provider, layer.as_ref()).await);
                sleep(Duration::from_secs_f64(job.rest)).await;
            }
            lost
        });
    }
    let lost = callers.join_all().await.into_iter().sum();
    (start..provider.elapsed(), lost)
}

/// Returns whether the call succeeded.
async fn send(call: Call, provider: &Arc<Provider>, layer: Option<&RateLimitLayer>) -> bool {
    let answer = || provider.clone().answer(call);
    let Some(layer) = layer else {
        return honouring_retry_after(u32::MAX, answer).await;
    };
    let route = &provider.world.routes[call.route];
    let uri = format!(
        "http://api.test{}/{}/{}",
        provider.world.prefix, route.name, call.id
    );
    let mut request = Request::builder().method(&route.method).uri(uri);
    if !route.method.is_idempotent() {
        request = request.header("idempotency-key", call.seed);
    }
    if matches!(route.kind, Kind::Free(_)) {
        request = request.header("if-none-match", "\"1\"");
    }
    let response = layer
        .layer(service_fn(|_| answer()))
        .send(request.body(()).unwrap())
        .await;
    response.is_ok_and(|response| response.status().as_u16() < 400)
}
