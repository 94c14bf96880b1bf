//! What the `host` kind does with memory, with the producer in a process of its own.

mod support;

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use memtrade_tier::{Ask, Batch, FabricKind, Lane, Route};
use memtrade_wire::SLAB_BYTES;
use memtrade_wire::frame::Extent;
use support::{Grant, fabric, read, write};

const AS_PRODUCER: &str = "MEMTRADE_TEST_AS_PRODUCER";
/// The tests look at all of this process's mappings.
static ALONE: Mutex<()> = Mutex::new(());

/// Has slab 0, and answers a line of stdin with a line of stderr.
struct Producer(Child, BufReader<ChildStderr>);

impl Producer {
    /// Runs the calling test again. In that run, this serves and never returns.
    fn start() -> Self {
        if env::var_os(AS_PRODUCER).is_some() {
            serve();
        }
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap()])
            .env(AS_PRODUCER, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let answers = BufReader::new(child.stderr.take().unwrap());
        Self(child, answers)
    }

    fn lane(&mut self, route: &dyn Route) -> Box<dyn Lane> {
        let mut lane = route.open_lane(self, 64).unwrap();
        assert!(lane.enter(0, self).unwrap());
        lane
    }
}

fn serve() -> ! {
    let fabric = fabric(FabricKind::Host, None);
    let grant = Grant::new(&memtrade_mapped::host(&fabric).unwrap(), &fabric);
    let (mut memory, mut call) = (grant.tenant.provide(0).ok(), grant.call());
    for line in io::stdin().lines() {
        let answer = match &*line.unwrap() {
            "revoke" => memory.take().map(|_| Vec::new()).unwrap(),
            question => call.ask(question.as_bytes()).unwrap(),
        };
        io::stderr().write_all(&[&answer[..], b"\n"].concat()).unwrap();
    }
    std::process::exit(0)
}

impl Ask for Producer {
    fn ask(&mut self, question: &[u8]) -> io::Result<Vec<u8>> {
        self.0.stdin.as_ref().unwrap().write_all(&[question, b"\n"].concat())?;
        let mut answer = Vec::new();
        self.1.read_until(b'\n', &mut answer).map(|_| answer)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + Duration::from_secs(30)
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

fn route() -> Box<dyn Route> {
    memtrade_mapped::route(&fabric(FabricKind::Host, None)).unwrap()
}

/// A field of `smaps`, for each of this process's mappings of a slab.
fn slab_mappings(field: &str) -> Vec<String> {
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let value = |rest: &str| rest.lines().find_map(|it| it.strip_prefix(field)).unwrap().to_owned();
    smaps.split("memfd:memtrade-slab").skip(1).map(|rest| value(rest).trim().into()).collect()
}

#[test]
fn lanes_share_one_mapping_which_revocation_empties_and_the_last_lane_removes() {
    let _alone = ALONE.lock();
    let (mut producer, route) = (Producer::start(), route());
    let [mut first, mut second] = [(); 2].map(|()| producer.lane(&*route));
    assert!(write(&mut *first, 0, 9, b"shared"));
    assert_eq!(read(&mut *second, 0, 9, 6).unwrap(), b"shared");
    let [flags] = &slab_mappings("VmFlags:")[..] else { panic!("not one mapping") };
    assert!(flags.contains(" dc") && flags.contains(" dd"), "forked or dumped: {flags}");

    producer.ask(b"revoke").unwrap();
    assert_eq!(slab_mappings("Rss:"), ["0 kB"]);
    assert!(!write(&mut *first, 0, 9, b"late"));
    assert_eq!(slab_mappings("Rss:"), ["0 kB"]);
    assert_eq!(read(&mut *second, 0, 9, 6), None);
    assert!(slab_mappings("Rss:").is_empty());
}

#[test]
fn a_killed_producers_memory_is_freed_without_the_consumers_help() {
    let _alone = ALONE.lock();
    let (mut producer, route) = (Producer::start(), route());
    let lanes = [(); 2].map(|()| producer.lane(&*route));
    let resident_kib = || slab_mappings("Rss:")[0].replace(" kB", "").parse::<u32>().unwrap();
    assert!(resident_kib() >= SLAB_BYTES >> 10);
    producer.0.kill().unwrap();
    let deadline = producer.deadline();
    while resident_kib() > 2048 {
        assert!(Instant::now() < deadline, "the slab is still resident");
        thread::sleep(Duration::from_millis(5));
    }
    for mut lane in lanes {
        let extents = &[Extent { slab_id: 0, offset: 0, length: 1 }];
        assert!(lane.start(Batch { extents, data: None }).is_err());
    }
}

#[test]
fn a_slab_costs_nothing_until_it_is_entered_and_is_then_all_the_producers() {
    let _alone = ALONE.lock();
    let fabric = fabric(FabricKind::Host, None);
    let grant = Grant::new(&memtrade_mapped::host(&fabric).unwrap(), &fabric);
    let memory = grant.tenant.provide(0).unwrap();
    assert!(memory.shared_bytes() <= 2 << 20);
    let flags = slab_mappings("VmFlags:");
    assert!(flags.last().unwrap().contains(" lo"), "the stamp can be swapped: {flags:?}");
    grant.call().ask(br#"{"Slab":0}"#).unwrap();
    let filled_bytes = memory.shared_bytes();
    assert!(filled_bytes >= SLAB_BYTES.into());
    assert!(write(&mut *grant.lane(&[0]), 0, SLAB_BYTES / 2, &[1; 1 << 20]));
    assert_eq!(memory.shared_bytes(), filled_bytes);
}
