//! The slab server. `memtrade producer run` starts it and steers it through [`control`].
//!
//! Each consumer connection has a thread of its own. One more thread, the [`watchdog`], enforces
//! deadlines and gives memory back, whether or not the agent or the broker is there to ask.
//! A [`redis`] grant's slabs are in the same books, but a store of its own holds their memory.

mod bandwidth;
mod connection;
mod control;
mod fast_access;
mod grant;
mod listener;
mod numa;
mod pressure;
mod process;
mod redis;
mod share;
mod slab;
mod sources;
mod store;
mod tenancy;
mod watchdog;

use std::io::{self, IsTerminal};
use std::net::TcpListener;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;

use bandwidth::Meter;
use control::{Config, Startup};
use sources::Sources;
use store::Store;

fn main() -> ExitCode {
    if std::env::args().len() > 1 || io::stdin().is_terminal() {
        let version = env!("CARGO_PKG_VERSION");
        eprintln!("memtrade-slabd {version} is not run by hand; use `memtrade producer run`");
        return ExitCode::from(2);
    }
    memtrade_log::configure("memtrade.slabd");
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            if control::send(&Startup::Error(error.to_string())).is_err() {
                memtrade_log::error(&format!("memtrade-slabd: {error}"));
            }
            ExitCode::FAILURE
        }
    }
}

fn run() -> io::Result<()> {
    process::prepare();
    let Some(config) = control::receive::<Config>()? else { return Ok(()) };
    let socket = TcpListener::bind(config.listen).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot listen on {}: {error}", config.listen))
    })?;
    let meter = Arc::new(Meter::new(config.bandwidth_bytes_per_second));
    let site = config.stores.map(|settings| redis::Site::new(settings, config.listen.ip(), &meter));
    let site = site.transpose()?.map(Arc::new);
    let sources = Sources::open(&config.fabrics, config.numa_node)?;
    control::send(&Startup::Listening(socket.local_addr()?))?;

    let store = Arc::new(Store::new(meter, site, sources));
    spawn("listener", &store, move |store| listener::run(&socket, store))?;
    spawn("watchdog", &store, move |store| watchdog::run(store, config.watch))?;
    spawn("reporter", &store, |store| control::report(store))?;
    control::obey(&store)
}

/// Starts a thread that the server cannot do without: if it ends, so does the process.
fn spawn(
    name: &str,
    store: &Arc<Store>,
    work: impl FnOnce(&Arc<Store>) + Send + 'static,
) -> io::Result<()> {
    let store = Arc::clone(store);
    let vital = move || {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&store)));
        std::process::exit(1);
    };
    thread::Builder::new().name(name.to_owned()).spawn(vital).map(drop)
}
