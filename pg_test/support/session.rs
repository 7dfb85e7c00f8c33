//! One connection. Values travel as text, and anything unexpected fails the test.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use postgres::error::DbError;
use postgres::{Client, Config, NoTls, SimpleQueryMessage};

use super::{PATIENCE, wait_for};

type Outcome = Result<Vec<Row>, Box<Message>>;

/// An error or a notice. Absent fields are empty, as is the code of a lost connection.
#[derive(Debug, Default)]
pub struct Message {
    pub severity: String,
    pub code: String,
    pub message: String,
    pub detail: String,
    pub hint: String,
    pub context: String,
    /// The source file and the line that raised it.
    pub source: (String, u32),
}

impl Message {
    fn from_server(report: &DbError) -> Message {
        Message {
            severity: report.severity().into(),
            code: report.code().code().into(),
            message: report.message().into(),
            detail: report.detail().unwrap_or_default().into(),
            hint: report.hint().unwrap_or_default().into(),
            context: report.where_().unwrap_or_default().into(),
            source: (report.file().unwrap_or_default().into(), report.line().unwrap_or_default()),
        }
    }

    fn from_error(error: postgres::Error) -> Box<Message> {
        Box::new(match error.as_db_error() {
            Some(report) => Message::from_server(report),
            None => Message { message: error.to_string(), ..Message::default() },
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct Row(Vec<(String, Option<String>)>);

impl Row {
    /// `None` is NULL.
    #[track_caller]
    pub fn get(&self, column: &str) -> Option<&str> {
        match self.0.iter().find(|(name, _)| name == column) {
            Some((_, value)) => value.as_deref(),
            None => panic!("no column {column} in {self:?}"),
        }
    }

    #[track_caller]
    pub fn text(&self, column: &str) -> &str {
        self.get(column).expect("a value, not NULL")
    }

    #[track_caller]
    pub fn int(&self, column: &str) -> i64 {
        self.text(column).parse().expect("an integer")
    }

    #[track_caller]
    pub fn is(&self, column: &str) -> bool {
        self.text(column) == "t"
    }

    fn first(&self) -> String {
        self.0[0].1.clone().unwrap_or_else(|| "NULL".into())
    }
}

/// A statement that is running in the background.
#[must_use]
pub struct Pending {
    sql: String,
    outcome: Receiver<Outcome>,
}

impl Pending {
    #[track_caller]
    pub fn finish(self) -> Outcome {
        match self.outcome.recv_timeout(PATIENCE) {
            Ok(outcome) => outcome,
            Err(_) => panic!("no answer to: {}", self.sql),
        }
    }

    #[track_caller]
    pub fn rows(self) -> Vec<Row> {
        let sql = self.sql.clone();
        match self.finish() {
            Ok(rows) => rows,
            Err(error) => panic!("{sql}\nfailed: {error:#?}"),
        }
    }

    /// The first row.
    #[track_caller]
    pub fn row(self) -> Row {
        let sql = self.sql.clone();
        let Some(row) = self.rows().into_iter().next() else {
            panic!("no row from: {sql}");
        };
        row
    }

    #[track_caller]
    pub fn error(self) -> Message {
        let sql = self.sql.clone();
        match self.finish() {
            Ok(rows) => panic!("{sql}\nshould have failed, but gave {rows:?}"),
            Err(error) => *error,
        }
    }
}

/// Waits, when dropped, until a backend has exited. Only then are its locks and its snapshot gone,
/// and its statistics counted.
struct Backend(Option<File>);

impl Backend {
    fn watch(pid: i64) -> Backend {
        // An open file stays with its process, even if the ID is given to another.
        Backend(File::open(format!("/proc/{pid}/cmdline")).ok())
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        let Some(file) = self.0.as_ref().filter(|_| !std::thread::panicking()) else { return };
        let is_running = || matches!(file.read_at(&mut [0], 0), Ok(1));
        wait_for("a backend to exit", || (!is_running()).then_some(()));
    }
}

/// The fields are dropped in this order.
struct Connection {
    client: Client,
    backend: Backend,
}

impl Connection {
    fn ask(&mut self, sql: &str) -> Outcome {
        let answer = self.client.simple_query(sql);
        if answer.is_err() {
            // The server sends an error before it cleans up, but takes the next query only after.
            let _ = self.client.simple_query("");
        }
        answer.map(rows_of).map_err(Message::from_error)
    }
}

pub struct Session {
    pub pid: i64,
    address: Config,
    connection: Arc<Mutex<Connection>>,
    notices: Arc<Mutex<Vec<Message>>>,
}

impl Session {
    pub(super) fn open(mut address: Config) -> Result<Session, postgres::Error> {
        let notices = Arc::new(Mutex::new(Vec::new()));
        let sink = notices.clone();
        address.notice_callback(move |n| sink.lock().unwrap().push(Message::from_server(&n)));
        let connection = Connection { client: address.connect(NoTls)?, backend: Backend(None) };
        let connection = Arc::new(Mutex::new(connection));
        let mut session = Session { pid: 0, address, connection, notices };
        session.pid = session.int("SELECT pg_backend_pid()");
        session.connection.lock().unwrap().backend = Backend::watch(session.pid);
        Ok(session)
    }

    /// A new connection to the same database, as the same role.
    pub fn another(&self) -> Session {
        Session::open(self.address.clone()).expect("the server accepts connections")
    }

    /// Sends `sql` as one query, without waiting for it.
    pub fn spawn(&self, sql: &str) -> Pending {
        let (sender, outcome) = mpsc::channel();
        let (connection, query) = (self.connection.clone(), sql.to_owned());
        std::thread::spawn(move || {
            let answer = connection.lock().unwrap().ask(&query);
            drop(connection);
            let _ = sender.send(answer);
        });
        Pending { sql: sql.into(), outcome }
    }

    /// Runs a script as psql would: statement by statement, each its own transaction.
    #[track_caller]
    pub fn run(&self, script: &str) {
        let mut statement = String::new();
        for piece in script.split_inclusive(';') {
            statement += piece;
            let closed = |quote| statement.matches(quote).count().is_multiple_of(2);
            if closed("'") && closed("$$") {
                self.rows(&std::mem::take(&mut statement));
            }
        }
        assert_eq!(statement, "", "an open quote");
    }

    #[track_caller]
    pub fn try_run(&self, sql: &str) -> Outcome {
        self.spawn(sql).finish()
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<Row> {
        self.spawn(sql).rows()
    }

    /// The first row.
    #[track_caller]
    pub fn row(&self, sql: &str) -> Row {
        self.spawn(sql).row()
    }

    /// The first column. NULL is `"NULL"`.
    #[track_caller]
    pub fn column(&self, sql: &str) -> Vec<String> {
        self.rows(sql).iter().map(Row::first).collect()
    }

    /// The first value. NULL is `"NULL"`.
    #[track_caller]
    pub fn text(&self, sql: &str) -> String {
        self.row(sql).first()
    }

    #[track_caller]
    pub fn int(&self, sql: &str) -> i64 {
        self.text(sql).parse().expect("an integer")
    }

    #[track_caller]
    pub fn is(&self, sql: &str) -> bool {
        self.text(sql) == "t"
    }

    #[track_caller]
    pub fn error(&self, sql: &str) -> Message {
        self.spawn(sql).error()
    }

    /// Asserts that `sql` fails with this SQLSTATE, and with a hint.
    #[track_caller]
    pub fn refuses(&self, sql: &str, code: &str) -> Message {
        let error = self.error(sql);
        assert_eq!(error.code, code, "{sql}\n{error:#?}");
        assert_ne!(error.hint, "", "no hint for {sql}\n{error:#?}");
        error
    }

    /// The notices and warnings since the last call.
    pub fn notices(&self) -> Vec<Message> {
        std::mem::take(&mut self.notices.lock().unwrap())
    }

    /// The first row of the report of `vacuum_ext.vacuum(arguments)`.
    #[track_caller]
    pub fn vacuum(&self, arguments: &str) -> Row {
        self.spawn_vacuum(arguments).row()
    }

    pub fn spawn_vacuum(&self, arguments: &str) -> Pending {
        self.spawn(&format!("SELECT * FROM vacuum_ext.vacuum({arguments})"))
    }

    /// Polls a query until its first value is true.
    #[track_caller]
    pub fn wait_until(&self, sql: &str) {
        wait_for(sql, || {
            let values = self.column(sql);
            values.first().filter(|value| *value == "t").map(drop)
        });
    }

    /// Waits until `other` is queued for a heavyweight lock. A concurrent index build also waits for
    /// the snapshot of the query that asks, and that wait does not count.
    #[track_caller]
    pub fn wait_until_blocked(&self, other: &Session) {
        let pid = other.pid;
        self.wait_until(&format!(
            "WITH locks AS (TABLE pg_locks)
             SELECT true FROM locks theirs WHERE pid = {pid} AND NOT granted AND NOT EXISTS (
                 SELECT FROM locks WHERE pid = pg_backend_pid() AND virtualxid = theirs.virtualxid)"
        ));
    }

    /// A new session that holds a snapshot from now until it commits.
    pub fn old_snapshot(&self) -> Session {
        let holder = self.another();
        holder.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
        holder
    }

    /// A new session whose cursor `c` has fetched the first row of `query`, and so pins its page.
    pub fn open_cursor(&self, query: &str) -> Session {
        let holder = self.another();
        holder.run("SET enable_seqscan = off; SET enable_bitmapscan = off");
        holder.run(&format!("BEGIN; DECLARE c CURSOR FOR {query}"));
        holder.row("FETCH c");
        holder
    }

    pub fn cancel(&self, other: &Session) {
        self.run(&format!("SELECT pg_cancel_backend({})", other.pid));
    }

    /// Makes all WAL so far survive a crash, using no XID, and returns where it ends.
    pub fn flush_wal(&self) -> String {
        self.text("SELECT pg_switch_wal()")
    }

    /// Makes this session's changes so far show in the cumulative statistics.
    pub fn flush_statistics(&self) {
        self.run("SELECT pg_stat_force_next_flush()");
    }

    /// Runs `script` while the extension's materialized views pass for tables, which SQL can write.
    #[track_caller]
    pub fn tamper(&self, script: &str) {
        let disguise = |kind, has_rules| {
            self.run(&format!(
                "UPDATE pg_class SET relkind = '{kind}', relhasrules = {has_rules}
                 WHERE relnamespace = 'vacuum_ext'::regnamespace AND relname ~ '_rows$'"
            ));
        };
        disguise('r', false);
        self.run(script);
        disguise('m', true);
    }

    pub fn burn_xids(&self, count: u32) {
        self.run(&format!("CALL oracle.burn_xids({count})"));
    }
}

fn rows_of(messages: Vec<SimpleQueryMessage>) -> Vec<Row> {
    let row_of = |message| {
        let SimpleQueryMessage::Row(row) = message else {
            return None;
        };
        let cells = row.columns().iter().enumerate();
        let cells = cells.map(|(i, column)| (column.name().into(), row.get(i).map(Into::into)));
        Some(Row(cells.collect()))
    };
    messages.into_iter().filter_map(row_of).collect()
}
