//! Reads counted by the cache size that each needed, with older ones counting for less.

/// Each doubling of size has 64 bins, whose edges are whole slabs up to 8 GiB.
const BIN_SHIFT: u32 = f64::MANTISSA_DIGITS - 1 - 6;
const FIRST_EDGE_BYTES: f64 = 16.0;
/// Counts below this have faded to nothing.
const FAINTEST_READS: f64 = 1e-6;

#[derive(Debug, Clone)]
pub struct Curve {
    /// Rising. Below the first size every read misses.
    pub sizes_bytes: Vec<u64>,
    /// The share of reads that miss from each size up to the next.
    pub miss_ratios: Vec<f64>,
    pub requests_per_second: f64,
    /// The share of keys that are followed now.
    pub sample_rate: f64,
    pub sampled_keys: usize,
    /// How many reads the curve rests on, after ageing.
    pub sampled_reads: f64,
}

/// `reads` and `real_misses` are exact; the rest is scaled up from the sample.
#[derive(Default)]
pub(crate) struct Tally {
    pub reads: f64,
    pub real_misses: f64,
    pub sampled_real_misses: f64,
    pub incurable_misses: f64,
    pub sampled_reads: f64,
    pub seconds: f64,
    bins: Vec<f64>,
}

impl Tally {
    pub fn count_reuse(&mut self, needed_bytes: u64, weight: f64) {
        let bin = bin_of(needed_bytes);
        if self.bins.len() <= bin {
            self.bins.resize(bin + 1, 0.0);
        }
        self.bins[bin] += weight;
    }

    /// What was counted during `seconds` is aged along with them, so the rate stays right.
    pub fn age(&mut self, seconds: f64, half_life_seconds: f64) {
        let kept = (-seconds / half_life_seconds).exp2();
        self.seconds = (self.seconds + seconds) * kept;
        let totals = [
            &mut self.reads,
            &mut self.real_misses,
            &mut self.sampled_real_misses,
            &mut self.incurable_misses,
            &mut self.sampled_reads,
        ];
        for count in self.bins.iter_mut().chain(totals) {
            *count = if *count * kept < FAINTEST_READS { 0.0 } else { *count * kept };
        }
    }

    /// A sample holds too many or too few of the hottest keys. Those hit at any size, so dividing
    /// the estimated misses by the true number of reads cancels the error: SHARDS's adjustment.
    /// A hot key that is never stored misses at any size, and the true misses cancel that likewise.
    pub fn steps(&self) -> (Vec<u64>, Vec<f64>) {
        if self.reads == 0.0 {
            return Default::default();
        }
        let mut misses =
            (self.incurable_misses + self.real_misses - self.sampled_real_misses).max(0.0);
        let mut steps = Vec::new();
        for (bin, &reads) in self.bins.iter().enumerate().rev().filter(|(_, it)| **it > 0.0) {
            steps.push((edge_bytes(bin), (misses / self.reads).min(1.0)));
            misses += reads;
        }
        // The hits that the sample lacks belong to the smallest size.
        if self.bins.first().is_none_or(|&reads| reads == 0.0) && misses < self.reads * 0.999_999 {
            steps.push((edge_bytes(0), misses / self.reads));
        }
        steps.into_iter().rev().unzip()
    }
}

/// The bits of a float rise with its logarithm.
fn bin_of(bytes: u64) -> usize {
    let below = (bytes.saturating_sub(1) as f64).to_bits() >> BIN_SHIFT;
    (below + 1).saturating_sub(FIRST_EDGE_BYTES.to_bits() >> BIN_SHIFT) as usize
}

/// The most bytes that fall in the bin.
fn edge_bytes(bin: usize) -> u64 {
    f64::from_bits(FIRST_EDGE_BYTES.to_bits() + ((bin as u64) << BIN_SHIFT)) as u64
}
