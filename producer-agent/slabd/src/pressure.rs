//! Reads the kernel's view of memory and decides whether the owner is short of it right now.
//!
//! This is the last line of defence, so file cache counts as available until work stalls. The
//! agent is stricter, and gives notice well before.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use memtrade_wire::SLAB_BYTES;
use serde::Deserialize;

const STALL_WINDOW: Duration = Duration::from_secs(1);
const STALL_SHARE: f64 = 0.1;

/// What to watch. The agent finds the cgroups, so that only one program has to know how.
#[derive(Deserialize)]
pub struct Watch {
    /// Slabs are freed when less than half of this is available, until all of it is.
    pub headroom_bytes: u64,
    pub pools: Vec<Pool>,
}

/// Something that can run out of memory: the machine, a cgroup that we are in, or our node.
#[derive(Deserialize)]
pub struct Pool {
    kind: PoolKind,
    /// `/proc`, or the cgroup's or node's directory.
    path: PathBuf,
    /// What the kernel keeps free on a node.
    #[serde(default)]
    reserved_bytes: u64,
    #[serde(skip)]
    stall_sample: Option<StallSample>,
}

#[derive(Deserialize, Clone, Copy)]
#[serde(rename_all = "snake_case")]
enum PoolKind {
    Machine,
    CgroupV1,
    CgroupV2,
    Node,
}

#[derive(Clone, Copy)]
struct StallSample {
    at: Instant,
    total_us: u64,
    resident_bytes: u64,
}

struct Level {
    capacity_bytes: u64,
    /// Not even used as cache.
    unused_bytes: u64,
    available_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Bytes(u64),
    Stalled,
}

pub struct Reading {
    /// How far available memory is above the point at which slabs are freed.
    pub margin_bytes: u64,
    pub need: Option<Need>,
}

impl Watch {
    pub fn read(&mut self, resident_bytes: u64, now: Instant) -> Reading {
        let mut available_bytes = u64::MAX;
        let mut stalled = false;
        for pool in &mut self.pools {
            let Some(level) = pool.level() else { continue };
            available_bytes = available_bytes.min(level.available_bytes);
            // With memory to spare here, a stall comes from a limit that our slabs are not under.
            let full = level.unused_bytes < self.headroom_bytes.max(level.capacity_bytes / 20);
            stalled |= pool.is_stalling(resident_bytes, now) && full;
        }
        let floor_bytes = self.headroom_bytes / 2;
        let need = if available_bytes < floor_bytes {
            Some(Need::Bytes(self.headroom_bytes - available_bytes))
        } else {
            stalled.then_some(Need::Stalled)
        };
        Reading { margin_bytes: available_bytes.saturating_sub(floor_bytes), need }
    }
}

impl Pool {
    /// None for a cgroup that has no limit or has vanished.
    fn level(&self) -> Option<Level> {
        let number = |name| text(&self.path, name)?.trim().parse::<u64>().ok();
        let (capacity_bytes, used_bytes, stat, prefix) = match self.kind {
            PoolKind::Machine => {
                let meminfo = text(&self.path, "meminfo")?;
                let bytes = |name| counter(&meminfo, name).map(|kib| kib << 10);
                return Some(Level {
                    capacity_bytes: bytes("MemTotal:")?,
                    unused_bytes: bytes("MemFree:")?,
                    available_bytes: bytes("MemAvailable:").or(bytes("MemFree:"))?,
                });
            }
            PoolKind::Node => return self.node_level(),
            PoolKind::CgroupV1 => {
                let stat = text(&self.path, "memory.stat").unwrap_or_default();
                let inherited = counter(&stat, "hierarchical_memory_limit");
                // It limits memory and swap together, so swapping out makes no room under it.
                let joint = counter(&stat, "hierarchical_memsw_limit")
                    .map(|bytes| bytes.saturating_sub(counter(&stat, "total_swap").unwrap_or(0)));
                let limit =
                    [number("memory.limit_in_bytes"), inherited, joint].into_iter().flatten().min();
                // Version 1 writes "no limit" as a number near 2^63.
                let limit = limit.filter(|&bytes| bytes < 1 << 60)?;
                (limit, number("memory.usage_in_bytes")?, stat, "total_")
            }
            PoolKind::CgroupV2 => {
                let limit = number("memory.max").into_iter().chain(number("memory.high")).min()?;
                let stat = text(&self.path, "memory.stat").unwrap_or_default();
                (limit, number("memory.current")?, stat, "")
            }
        };
        let cache = |list| counter(&stat, &format!("{prefix}{list}_file")).unwrap_or(0);
        let pinned_bytes = used_bytes.saturating_sub(cache("active") + cache("inactive"));
        Some(Level {
            capacity_bytes,
            unused_bytes: capacity_bytes.saturating_sub(used_bytes),
            available_bytes: capacity_bytes.saturating_sub(pinned_bytes),
        })
    }

    fn node_level(&self) -> Option<Level> {
        let meminfo = text(&self.path, "meminfo")?;
        // Each line begins with `Node` and its number.
        let bytes = |name| {
            let found = meminfo.lines().find_map(|line| counter(line.splitn(3, ' ').nth(2)?, name));
            found.map(|kib| kib << 10)
        };
        let free_bytes = bytes("MemFree:")?;
        let cache_bytes = bytes("Active(file):")? + bytes("Inactive(file):")?;
        Some(Level {
            capacity_bytes: bytes("MemTotal:")?,
            unused_bytes: free_bytes.saturating_sub(self.reserved_bytes),
            available_bytes: (free_bytes + cache_bytes).saturating_sub(self.reserved_bytes),
        })
    }

    /// True at most once a window. Without pressure data, available memory decides alone.
    fn is_stalling(&mut self, resident_bytes: u64, now: Instant) -> bool {
        if self.stall_sample.is_some_and(|sample| now < sample.at + STALL_WINDOW) {
            return false;
        }
        let sample = self.stall_total_us();
        let sample = sample.map(|total_us| StallSample { at: now, total_us, resident_bytes });
        let earlier = std::mem::replace(&mut self.stall_sample, sample);
        earlier.zip(sample).is_some_and(|(earlier, sample)| {
            let stalled = Duration::from_micros(sample.total_us.saturating_sub(earlier.total_us));
            // Filling slabs stalls us too, while the kernel makes room. That is not the owner.
            let filling = resident_bytes >= earlier.resident_bytes + u64::from(SLAB_BYTES);
            !filling && stalled >= (now - earlier.at).mul_f64(STALL_SHARE)
        })
    }

    fn stall_total_us(&self) -> Option<u64> {
        let pressure = match self.kind {
            PoolKind::Machine => text(&self.path, "pressure/memory")?,
            PoolKind::Node => return None,
            _ => text(&self.path, "memory.pressure")?,
        };
        let some = pressure.lines().find(|line| line.starts_with("some"))?;
        some.rsplit_once("total=")?.1.trim().parse().ok()
    }
}

fn text(directory: &Path, name: &str) -> Option<String> {
    fs::read_to_string(directory.join(name)).ok()
}

/// The number after `name` in a file of `name number` lines.
pub fn counter(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_swapped_counts_against_a_joint_limit_on_version_1() {
        let path = std::env::temp_dir().join(format!("slabd-pressure-{}", std::process::id()));
        fs::create_dir_all(&path).unwrap();
        fs::write(path.join("memory.limit_in_bytes"), "3000").unwrap();
        fs::write(path.join("memory.usage_in_bytes"), "500").unwrap();
        let pool = Pool { kind: PoolKind::CgroupV1, path, reserved_bytes: 0, stall_sample: None };
        let available = [0, 1000, 2000, 5000].map(|swapped| {
            let stat = format!("hierarchical_memsw_limit 4000\ntotal_swap {swapped}\n");
            fs::write(pool.path.join("memory.stat"), stat).unwrap();
            pool.level().unwrap().available_bytes
        });
        fs::remove_dir_all(&pool.path).unwrap();
        assert_eq!(available, [2500, 2500, 1500, 0]);
    }
}
