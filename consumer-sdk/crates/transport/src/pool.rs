//! The slabs of one lease that can be used now, by the broker's word and the producers' own.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use memtrade_lease::{
    Broker, Failure, FailureReason, Grant, Latency, Lease, LeaseError, Report, Upkeep,
};
use memtrade_tier::Fabric;
use memtrade_wire::frame::MAX_DATA_BYTES;

use crate::bell::Bell;
use crate::connection::Endpoint;
use crate::fast_tier::FastTier;
use crate::link::{Link, State, Traffic};

const LEAST_PATIENCE: Duration = Duration::from_secs(1);
/// A shorter outage costs misses while it lasts, but no data.
const LEAST_OUTAGE: Duration = Duration::from_secs(3);
/// How long a producer has to tell the broker of a slab that it took back, and stop being paid.
const CONFESSION_TIME: Duration = Duration::from_secs(30);
const EARLY_NOTICES: usize = 64;

#[derive(Clone)]
pub struct Slab {
    pub link: Arc<Link>,
    pub id: u32,
    /// Which stripe it belongs to, in a lease with a durability.
    pub stripe: Option<u32>,
    /// Set while the slab is under notice.
    pub revoked_at: Option<Instant>,
}

pub struct Pool {
    pub upkeep: Upkeep,
    /// Rung whenever [`Pool::refresh`] may give a new answer.
    pub changed: Arc<Bell>,
    pub traffic: Arc<Traffic>,
    patience: Duration,
    fabrics: Vec<Fabric>,
    /// The holder asked for a fast tier by name.
    insists: bool,
    has_mapped_link: AtomicBool,
    /// By grant id; None once the pool is closed.
    links: Mutex<Option<HashMap<String, Arc<Link>>>>,
}

impl Pool {
    /// Takes the lease. `timeout` is how long a producer may take to answer. The request's `fabrics`
    /// describe this machine's devices, of which the broker hears only the ids.
    pub fn open(
        broker: Broker,
        mut request: serde_json::Value,
        timeout: Duration,
    ) -> Result<Self, LeaseError> {
        let mut fabrics: Vec<Fabric> = Vec::new();
        if let Some(described) = request.get_mut("fabrics") {
            let unreadable = |error| tier_refusal(format!("the fabrics cannot be read: {error}"));
            fabrics = serde_json::from_value(described.take()).map_err(unreadable)?;
            *described = fabrics.iter().map(Fabric::id).collect();
        }
        let insists = request["tier"].as_str().is_some_and(|tier| tier != "tcp");
        let changed = Arc::new(Bell::default());
        let bell = changed.clone();
        Ok(Self {
            upkeep: Upkeep::start(broker, request, move || bell.ring())?,
            changed,
            traffic: Arc::default(),
            patience: timeout.max(LEAST_PATIENCE),
            fabrics,
            insists,
            has_mapped_link: false.into(),
            links: Mutex::new(Some(HashMap::new())),
        })
    }

    /// Brings the links in line with the lease, queues what the broker should hear, and lists the
    /// slabs whose contents still stand. Call it on [`Pool::changed`] and a few times a second.
    pub fn refresh(&self) -> Vec<Slab> {
        self.refresh_keeping(|_| false)
    }

    /// Like [`Pool::refresh`]. Reporting a failure ends the grant, so a link that may yet recover
    /// is not reported while it `is_needed`.
    pub fn refresh_keeping(&self, is_needed: impl Fn(&Arc<Link>) -> bool) -> Vec<Slab> {
        let mut links = self.links.lock().unwrap();
        let Some(links) = links.as_mut() else { return Vec::new() };
        let lease = self.upkeep.lease();
        let in_touch_since = self.upkeep.standing().in_touch_since;
        let has_ended = |id: &String| lease.grants.iter().all(|grant| grant.id != *id);
        links.extract_if(|id, _| has_ended(id)).for_each(|(_, link)| link.close());

        let (mut slabs, mut report) = (Vec::new(), Report::default());
        for grant in &lease.grants {
            if !links.contains_key(&grant.id) && !grant.slab_ids.is_empty() {
                links.extend(self.connect(grant).map(|link| (grant.id.clone(), link)));
            }
            let Some(link) = links.get(&grant.id) else { continue };
            let mut state = link.lock();
            forget_old_notices(&mut state, grant);
            if state.failure.is_none() {
                let standing = standing_slabs(link, &state, &lease, grant);
                state.slab_ids = standing.iter().map(|slab| slab.id).collect();
                slabs.extend(standing);
            }
            let is_useless =
                !is_needed(link) && self.is_useless(link, &state, grant, in_touch_since);
            if let Some(reason) = state.failure.or(is_useless.then_some(FailureReason::Unreachable))
            {
                report.failures.push(Failure { grant_id: grant.id.clone(), reason });
            } else if let Some(round_trip) = state.round_trip {
                let round_trip_ms = (round_trip.as_secs_f64() * 1e3).clamp(1e-3, 60e3);
                let (grant_id, tier) = (grant.id.clone(), link.tier());
                report.latencies.push(Latency { grant_id, round_trip_ms, tier });
            }
        }
        self.upkeep.observe(report);
        slabs
    }

    /// None if no thread can be started now; the next refresh tries again.
    fn connect(&self, grant: &Grant) -> Option<Arc<Link>> {
        let endpoint = Endpoint {
            address: grant.address.clone(),
            grant_id: grant.id.clone(),
            secret: grant.secret.clone(),
        };
        let fabric = self.fabrics.iter().find(|it| Some(it.id()) == grant.fabric);
        self.has_mapped_link.fetch_or(fabric.is_some_and(Fabric::is_mapped), Relaxed);
        Link::start(
            endpoint,
            fabric.cloned().map(FastTier::new),
            self.patience,
            self.traffic.clone(),
            self.changed.clone(),
        )
        .ok()
    }

    fn is_useless(
        &self,
        link: &Link,
        state: &State,
        grant: &Grant,
        in_touch_since: Option<Instant>,
    ) -> bool {
        let outage = LEAST_OUTAGE.max(self.patience * 2);
        let is_down = state.down_since.is_some_and(|since| since.elapsed() > outage);
        // One full frame can put a slow lease in debt for this long.
        let debt =
            MAX_DATA_BYTES as u64 / grant.bandwidth_bytes_per_second.unwrap_or(u64::MAX).max(1);
        let serves_nothing = link.failed_reads.length() > outage
            || link.throttles.length() > outage * 2 + Duration::from_secs(debt * 2);
        let is_overdue = |at: &Instant| at.elapsed() > CONFESSION_TIME;
        let bills_for_nothing = in_touch_since.as_ref().is_some_and(is_overdue)
            && grant.slab_ids.iter().any(|id| state.notices.get(id).is_some_and(is_overdue));
        is_down || serves_nothing || bills_for_nothing
    }

    /// Once the links are up: refuses a lease whose tier was asked for by name and does not work.
    pub fn check_tier(&self) -> Result<(), LeaseError> {
        let trouble = self.insists.then(|| self.tier_trouble()).flatten();
        trouble
            .map(|cause| format!("{cause}; or use transport 'auto'"))
            .map_or(Ok(()), |it| Err(tier_refusal(it)))
    }

    /// Whether [`Link::read_mapped`] is worth trying.
    pub fn may_be_mapped(&self) -> bool {
        self.has_mapped_link.load(Relaxed)
    }

    /// How many grants use each tier now.
    pub fn tiers(&self) -> BTreeMap<&'static str, usize> {
        let mut tiers = BTreeMap::new();
        for link in self.links().iter().filter(|link| link.is_up()) {
            *tiers.entry(link.tier()).or_default() += 1;
        }
        tiers
    }

    /// Why some grant is on TCP although it has a fast tier.
    pub fn tier_trouble(&self) -> Option<String> {
        self.links().iter().find_map(|link| link.tier_trouble())
    }

    pub fn links(&self) -> Vec<Arc<Link>> {
        self.links.lock().unwrap().iter().flat_map(HashMap::values).cloned().collect()
    }

    /// The last error of a link that is not up, to explain why slabs are missing.
    pub fn trouble(&self) -> Option<String> {
        self.links()
            .iter()
            .filter(|link| !link.is_up())
            .find_map(|link| link.lock().trouble.clone())
    }

    /// Closes every link and releases the lease.
    pub fn close(&self) {
        let links = self.links.lock().unwrap().take();
        links.iter().flat_map(HashMap::values).for_each(|link| link.close());
        self.changed.ring();
        self.upkeep.release();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}

fn tier_refusal(detail: String) -> LeaseError {
    let (code, constraint) = ("tier_unavailable".into(), Some("tier".into()));
    LeaseError::Refused { status: 409, code, detail, constraint }
}

fn standing_slabs(link: &Arc<Link>, state: &State, lease: &Lease, grant: &Grant) -> Vec<Slab> {
    let now = Instant::now();
    let slabs = grant.slab_ids.iter().enumerate().map(|(index, &id)| {
        let deadlines = [state.notices.get(&id).copied(), lease.revoked_at(grant, id)];
        let revoked_at = deadlines.into_iter().flatten().min();
        Slab { link: link.clone(), id, stripe: grant.slab_stripes.get(index).copied(), revoked_at }
    });
    slabs.filter(|slab| slab.revoked_at.is_none_or(|at| at > now)).collect()
}

/// A notice can outrun the broker's news of its slab, so those of higher ids are kept.
fn forget_old_notices(state: &mut State, grant: &Grant) {
    let highest = grant.slab_ids.iter().max();
    state.notices.retain(|id, _| Some(id) > highest || grant.slab_ids.contains(id));
    // Notices come in on the I/O path, which must not allocate.
    state.notices.reserve(grant.slab_ids.len() + EARLY_NOTICES);
}
