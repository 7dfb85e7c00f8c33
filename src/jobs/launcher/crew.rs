//! The launcher's workers. One stays only while errands keep coming for its post.

use super::errand::{Answer, Errand};
use crate::jobs::maintain::task::{Greeting, Orders};
use crate::jobs::request::Request;
use crate::pg::Oid;
use crate::pg::process::background::leader::{Heard, Post, Worker};
use crate::pg::process::background::worker::{database_is_free, gave_way};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::stats::staleness;
use std::cmp::Reverse;
use std::time::{Duration, Instant};

/// For a connection, and for a catalog's lock.
const PATIENCE: Duration = Duration::from_secs(10);
/// To connect and fill the caches costs more than the run of a small table.
const LONGEST_IDLE: Duration = Duration::from_secs(5);
/// For a busy database, and for the store.
const MOST_IDLE: usize = 2;
/// A worker keeps the settings that it began with, and its caches only grow.
const LONGEST_EMPLOYMENT: Duration = Duration::from_secs(20);

/// Why an errand was not done.
pub enum Loss {
    NoSlot,
    /// Its database is being copied, moved, renamed or dropped.
    InTheWay,
    Unreachable(Error),
    Failed(Error),
}

struct Hand<Duty> {
    worker: Worker,
    post: Post,
    /// With its start, if it does not take long by its nature.
    duty: Option<(Duty, Option<Instant>)>,
    hired: Instant,
    /// When it ended its last duty.
    idle_since: Instant,
    is_outdated: bool,
}

pub struct Crew<Duty> {
    request: Request,
    search_path: Option<String>,
    home: Oid,
    hands: Vec<Hand<Duty>>,
}

impl<Duty: Copy> Crew<Duty> {
    pub fn new(home: Oid) -> Self {
        Self { request: Request::default(), search_path: None, home, hands: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.hands.is_empty()
    }

    /// For every errand from now on.
    pub fn instruct(&mut self, request: Request, search_path: Option<String>) {
        (self.request, self.search_path) = (request, search_path);
        self.hands.iter_mut().for_each(|hand| hand.is_outdated = true);
    }

    pub fn give(&mut self, post: Post, duty: Duty, errand: &Errand) -> Result<(), Loss> {
        if !database_is_free(post.database) {
            return Err(Loss::InTheWay);
        }
        let fits = |hand: &Hand<Duty>| hand.is_idle() && hand.is_current() && hand.post == post;
        let at = match self.hands.iter().position(fits) {
            Some(at) => at,
            None => self.hire(post)?,
        };
        let since = (!matches!(errand, Errand::Turn(..))).then(Instant::now);
        self.hands[at].duty = Some((duty, since));
        self.hands[at].worker.send(errand);
        Ok(())
    }

    fn hire(&mut self, post: Post) -> Result<usize, Loss> {
        let (hired, first_xid) = (Instant::now(), staleness::next_xid().0);
        let orders = Orders {
            request: self.request,
            analyzes: None,
            started: hired,
            first_xid,
            is_dry: false,
        };
        let Some(mut worker) = Worker::start(post, orders) else {
            self.dismiss_idle(0);
            return Err(Loss::NoSlot);
        };
        let (query, is_elsewhere) = ("vacuum_ext.start()".into(), post.database != self.home);
        // A path that a role has chosen is not for an errand with the server's rights.
        let path = self.search_path.clone().filter(|_| post.login != Oid::INVALID);
        let settings = Vec::from_iter(path.map(|path| ("search_path".into(), path)));
        worker.send(&Greeting { query, settings, is_elsewhere, ..Greeting::default() });
        self.hands.push(Hand {
            worker,
            post,
            duty: None,
            hired,
            idle_since: hired,
            is_outdated: false,
        });
        Ok(self.hands.len() - 1)
    }

    /// Whether a slot is about to be free.
    pub fn has_leavers(&self) -> bool {
        self.hands.iter().any(|hand| hand.duty.is_none() && hand.worker.is_dismissed())
    }

    /// Those that have just worked may stay, as far as that leaves no more than `most` in all.
    pub fn dismiss_idle(&mut self, most: usize) {
        let busy = self.hands.iter().filter(|hand| hand.duty.is_some()).count();
        let mut room = most.saturating_sub(busy).min(MOST_IDLE);
        self.hands.sort_by_key(|hand| Reverse(hand.idle_since));
        for hand in self.hands.iter_mut().filter(|hand| hand.is_idle()) {
            let may_stay = hand.is_current() && hand.idle_since.elapsed() < LONGEST_IDLE;
            match room.checked_sub(1).filter(|_| may_stay) {
                Some(left) => room = left,
                None => hand.worker.dismiss(),
            }
        }
    }

    /// Cancels these duties.
    pub fn recall(&mut self, is_it: impl Fn(Duty) -> bool) {
        let hands = self.hands.iter_mut().filter(|hand| hand.duty.is_some_and(|it| is_it(it.0)));
        hands.for_each(|hand| hand.worker.recall());
    }

    /// The duties that have ended. It does not wait. A worker writes its own messages to the log.
    pub fn listen(&mut self) -> Vec<(Duty, Result<Answer, Loss>)> {
        let mut ended = Vec::new();
        self.hands.retain_mut(|hand| {
            let (result, stays) = match hand.hear() {
                Some(Ok(answer)) => (Ok(answer), true),
                Some(Err(error)) => (Err(hand.loss(error)), false),
                None if hand.hangs() => {
                    let message = "its worker cannot connect, or waits for a catalog's lock";
                    let hint = "See pg_locks.";
                    let error = Error::new(Code::ERRCODE_LOCK_NOT_AVAILABLE, message, hint);
                    (Err(Loss::Unreachable(error)), false)
                }
                None => return true,
            };
            hand.idle_since = Instant::now();
            ended.extend(hand.duty.take().map(|(duty, _)| (duty, result)));
            stays
        });
        ended
    }
}

impl<Duty: Copy> Hand<Duty> {
    fn is_idle(&self) -> bool {
        self.duty.is_none() && !self.worker.is_dismissed()
    }

    fn is_current(&self) -> bool {
        !self.is_outdated && self.hired.elapsed() < LONGEST_EMPLOYMENT
    }

    /// `Err` is the worker's exit.
    fn hear(&mut self) -> Option<Result<Answer, Option<Error>>> {
        loop {
            match self.worker.hear::<Answer>()? {
                Heard::Notice(..) => {}
                Heard::Reply(answer) => {
                    self.is_outdated |= answer.reply.ended_by.is_some();
                    return Some(Ok(answer));
                }
                Heard::Exit(error) => return Some(Err(error)),
            }
        }
    }

    fn loss(&self, error: Option<Error>) -> Loss {
        let error = error.unwrap_or_else(Error::terminated);
        if error.code == gave_way().code || !database_is_free(self.post.database) {
            Loss::InTheWay
        } else if self.worker.has_connected() {
            Loss::Failed(error)
        } else {
            Loss::Unreachable(error)
        }
    }

    fn hangs(&self) -> bool {
        let is_late = |since: Instant| since.elapsed() >= PATIENCE;
        let is_slow = self.duty.and_then(|(_, since)| since).is_some_and(is_late);
        (is_late(self.hired) && !self.worker.has_connected())
            || (is_slow && self.worker.waits_for_a_relation())
    }
}
