//! Pages on their way in: the thread that answers faults.

use std::ops::Range;

use memtrade_pages::{PAGE_BYTES, PageError};

use crate::listener::Listener;
use crate::pager::Pager;
use crate::repeats::Repeats;
use crate::table::{State, Table};
use crate::userfaultfd::Event;

/// The most faults that share a read of the store.
const BATCH_FAULTS: usize = 16;
/// The most untouched pages that one fault fills, when they are being touched in order.
const RUN_PAGES: usize = 16;
static ZEROS: [u8; RUN_PAGES * PAGE_BYTES] = [0; RUN_PAGES * PAGE_BYTES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub page: u32,
    pub is_write: bool,
}

pub struct FaultServer<'a> {
    pager: &'a Pager,
    repeats: Repeats,
    /// Faults on stored pages, each page once, which wait to be read together.
    wanted: Vec<Fault>,
    /// The pages that the last first touch filled.
    last_run: Range<u32>,
}

impl<'a> FaultServer<'a> {
    pub fn new(pager: &'a Pager) -> Self {
        Self { pager, repeats: Repeats::default(), wanted: Vec::new(), last_run: 0..0 }
    }

    pub fn run(mut self, mut listener: Listener) {
        let pager = self.pager;
        let mut events = [Event::default(); BATCH_FAULTS];
        loop {
            let count = listener.wait(&pager.mapping.faults, &mut events);
            let _serving = pager.serving.lock();
            if pager.check_open().is_err() {
                return;
            }
            events[..count].iter().for_each(|event| self.take(event));
            self.fetch_wanted();
            pager.ask_for_room_if_short();
        }
    }

    fn take(&mut self, event: &Event) {
        let page = self.pager.mapping.page_at(event.address);
        let fault = Fault { page, is_write: event.is_write() };
        let mut table = self.pager.table();
        table.counts.faults += 1;
        let is_missing = matches!(table.state(page), State::Stored | State::Untouched);
        drop(table);
        if is_missing {
            for companion in self.repeats.note(event.thread_id, fault) {
                self.answer(companion);
            }
        }
        self.answer(fault);
    }

    /// Goes by the table and not by the kind of fault, which may be out of date by now.
    fn answer(&mut self, fault: Fault) {
        let (page, mapping) = (fault.page, &self.pager.mapping);
        let mut table = self.pager.table();
        match table.state(page) {
            State::Stored => {
                drop(table);
                self.want(fault);
            }
            State::Untouched => {
                drop(table);
                self.fill_with_zeros(fault);
            }
            State::Clean | State::Blank if fault.is_write => {
                table.set(page, State::Dirty);
                table.counts.write_faults += 1;
                // Under the lock, or this could undo the protection of an eviction.
                mapping.allow_writes(page..page + 1);
            }
            State::Busy => table.has_waiters = true,
            State::Clean | State::Blank | State::Dirty | State::Barred => {
                mapping.wake(page..page + 1);
            }
        }
    }

    fn want(&mut self, fault: Fault) {
        match self.wanted.iter_mut().find(|wanted| wanted.page == fault.page) {
            Some(wanted) => wanted.is_write |= fault.is_write,
            None => self.wanted.push(fault),
        }
        if self.wanted.len() == BATCH_FAULTS {
            self.fetch_wanted();
        }
    }

    fn fill_with_zeros(&mut self, Fault { page, is_write }: Fault) {
        let pager = self.pager;
        if let Err(error) = pager.make_room(1) {
            return pager.fail(page, State::Untouched, error);
        }
        let mut table = pager.table();
        let run = self.next_run(&table, page);
        for page in run.clone() {
            table.set(page, if is_write { State::Dirty } else { State::Blank });
        }
        table.resident_pages += run.len();
        table.counts.first_touches += 1;
        pager.mapping.fill(page, &ZEROS[..run.len() * PAGE_BYTES], is_write);
        table.queue.extend(run.clone());
        self.last_run = run;
    }

    /// Twice the last run if this one follows on from it, else the one page.
    fn next_run(&self, table: &Table, page: u32) -> Range<u32> {
        let doubled = if page == self.last_run.end { 2 * self.last_run.len() } else { 1 };
        let most = doubled.clamp(1, RUN_PAGES).min(table.batch_pages()).min(table.free_pages());
        let following = (page..self.pager.mapping.pages()).take(most);
        let count = following.take_while(|&page| table.state(page) == State::Untouched).count();
        page..page + count as u32
    }

    fn fetch_wanted(&mut self) {
        let (pager, count) = (self.pager, self.wanted.len());
        if count == 0 {
            return;
        }
        let mut failures: Vec<(u32, PageError)> = Vec::new();
        match pager.make_room(count) {
            Ok(()) => self.fetch(&mut failures),
            Err(error) => failures.extend(self.wanted.iter().map(|fault| (fault.page, error))),
        }
        self.wanted.clear();
        failures.into_iter().for_each(|(page, error)| pager.fail(page, State::Stored, error));
    }

    fn fetch(&self, failures: &mut Vec<(u32, PageError)>) {
        let pager = self.pager;
        let mut pages = [0; BATCH_FAULTS];
        pages.iter_mut().zip(&self.wanted).for_each(|(page, fault)| *page = fault.page);
        pager.store.read(&pages[..self.wanted.len()], |index, outcome| {
            let Fault { page, is_write } = self.wanted[index];
            match outcome {
                Ok(bytes) => {
                    let mut table = pager.table();
                    table.set(page, if is_write { State::Dirty } else { State::Clean });
                    table.resident_pages += 1;
                    pager.mapping.fill(page, bytes, is_write);
                    table.queue.push_back(page);
                }
                Err(error) => failures.push((page, error)),
            }
        });
    }
}
