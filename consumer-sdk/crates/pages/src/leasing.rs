//! Asks the broker for the stripes, and chooses a durability if the holder has not.

use memtrade_lease::{Access, Broker, LeaseError};
use memtrade_transport::Pool;
use serde_json::{Value, json};

use crate::follower::EVACUATION_SHARE;
use crate::{Durability, OpenError, Options, PAGE_BYTES};

const LEAST_TERM_SECONDS: f64 = 600.0;
/// What a slow cloud disk takes in scattered pages. The usual term leaves time to evacuate at it.
const SLOW_DISK_BYTES_PER_SECOND: f64 = (10 << 20) as f64;
const LONGEST_USUAL_TERM_SECONDS: f64 = 86_400.0;
/// Wider codes save little, and make every read ask more producers.
const MOST_DATA_SPLITS: u8 = 4;
const CANNOT_PLACE: u16 = 409;

pub(crate) fn lease(access: &Access, options: &Options) -> Result<(Pool, Durability), OpenError> {
    let open = |durability: &Durability, may_queue| {
        let broker = Broker::new(access).map_err(OpenError::Invalid)?;
        let pool = Pool::open(broker, request(options, durability, may_queue), options.timeout())?;
        Ok((pool, durability.clone()))
    };
    let choices = options.durability.clone().map_or_else(|| choices(options), |it| vec![it]);
    let (last, preferred) = choices.split_last().expect("there is always a choice");
    let mut lack_of_tier = None;
    for durability in preferred {
        match open(durability, false) {
            Err(OpenError::Lease(error @ LeaseError::Refused { status: CANNOT_PLACE, .. })) => {
                lack_of_tier = lack_of_tier.or(Some(error).filter(is_about_tier));
            }
            outcome => return outcome,
        }
    }
    // The last choice may be too wide for the market whatever the tier, which would hide the cause.
    open(last, true).map_err(|error| match (&error, lack_of_tier) {
        (OpenError::Lease(LeaseError::Refused { status: CANNOT_PLACE, .. }), Some(it)) => it.into(),
        _ => error,
    })
}

fn is_about_tier(error: &LeaseError) -> bool {
    matches!(error, LeaseError::Refused { constraint: Some(name), .. } if name == "tier")
}

/// Those that survive the loss of a producer, by the slabs that they take. The disk comes last,
/// since it slows every write.
fn choices(options: &Options) -> Vec<Durability> {
    let coded = (2..=MOST_DATA_SPLITS).map(|data| Durability::Coded { data, parity: 1 });
    let mut choices: Vec<_> = [Durability::Replicas(2)].into_iter().chain(coded).collect();
    choices.sort_by_key(|durability| slabs(options, durability));
    choices.extend(options.spill.clone().map(Durability::Disk));
    choices
}

fn slabs(options: &Options, durability: &Durability) -> usize {
    let layout = durability.layout();
    layout.stripes_for(options.remote_pages()) * layout.width
}

fn request(options: &Options, durability: &Durability, may_queue: bool) -> Value {
    let mut request = options.request.clone();
    request["slabs"] = json!(slabs(options, durability));
    request["durability"] = match durability {
        Durability::Disk(_) => json!("disk"),
        _ => json!(durability.to_string()),
    };
    if !may_queue {
        request["queue_seconds"] = json!(0);
    }
    if request["duration_seconds"].is_null() {
        let bytes = f64::from(options.remote_pages()) * PAGE_BYTES as f64;
        let seconds = (bytes / SLOW_DISK_BYTES_PER_SECOND / EVACUATION_SHARE).ceil();
        request["duration_seconds"] =
            json!(seconds.clamp(LEAST_TERM_SECONDS, LONGEST_USUAL_TERM_SECONDS));
    }
    request
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_the_cheapest_for_the_size() {
        let order = |mebibytes: u64, spill: Option<&str>| {
            let (size_bytes, spill) = (mebibytes << 20, spill.map(Into::into));
            let choices = choices(&Options { size_bytes, spill, ..Options::default() });
            choices.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(order(64, None), "replicas:2 ec:2+1 ec:3+1 ec:4+1");
        assert_eq!(order(2048, Some("/x")), "ec:4+1 ec:3+1 ec:2+1 replicas:2 disk:/x");
    }
}
