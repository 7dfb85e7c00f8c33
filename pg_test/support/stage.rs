//! Private copies of the server, so that a test run installs nothing and disturbs no other.

use std::fs;
use std::io::{BufRead, Cursor};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use pgrx_pg_config::{PgConfig, Pgrx};

/// The major version of the server under test.
pub const MAJOR: u32 = cfg_select! {
    feature = "pg15" => 15,
    feature = "pg16" => 16,
    feature = "pg17" => 17,
    feature = "pg18" => 18,
};

/// These find the rest of the server from their own path, with links resolved.
const RELOCATED: [&str; 4] = ["postgres", "initdb", "pg_ctl", "pg_config"];

/// Its input ends when the test process does, however that happens.
const JANITOR: &str = r#"
    read -r _
    for data in "$1"/*/data; do "$2" stop --mode=immediate --pgdata="$data"; done
    rm -rf "$1""#;

pub static STAGE: LazyLock<Stage> = LazyLock::new(Stage::build);

pub struct Stage {
    root: PathBuf,
    /// The user and group that servers run as, when we are root.
    account: Option<(u32, u32)>,
    /// The programs of a server that has the extension.
    pub bin: PathBuf,
    /// The programs of one that has not.
    pub stock_bin: PathBuf,
    janitor: Option<Child>,
}

impl Stage {
    fn build() -> Stage {
        let server = Pgrx::from_config()
            .and_then(|pgrx| pgrx.get(&format!("pg{MAJOR}")))
            .expect("pgrx knows the server: see `cargo pgrx init`");
        let root = tempfile::Builder::new().prefix("vacuum_ext.").tempdir();
        let root = root.unwrap().keep().canonicalize().unwrap();
        let mut stage = Stage {
            account: server_account(),
            bin: relocate(&server, &root.join("server")),
            stock_bin: relocate(&server, &root.join("stock")),
            root,
            janitor: None,
        };
        stage.janitor = Some(stage.hire_janitor());
        install_extension(&stage.bin);
        stage
    }

    fn hire_janitor(&self) -> Child {
        if let Some((user, group)) = self.account {
            // It must own what it is to remove: the links, never what they point to.
            let owner = format!("{user}:{group}");
            succeed(Command::new("chown").args(["-RhP", &owner]).arg(&self.root));
        }
        self.command("sh")
            .args(["-c", JANITOR, "janitor"])
            .args([&self.root, &self.bin.join("pg_ctl")])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    }

    /// A command that runs as the servers' user, and sees none of the caller's `PG*` variables.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.root).stdin(Stdio::null());
        remove_variables(&mut command, &["PG"]);
        if let Some((user, group)) = self.account {
            command.uid(user).gid(group);
        }
        command
    }

    /// A new directory that only the servers' user can enter.
    pub fn directory(&self) -> PathBuf {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let path = self.root.join(number.to_string());
        fs::create_dir(&path).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
        if let Some((user, group)) = self.account {
            chown(&path, Some(user), Some(group)).unwrap();
        }
        path
    }
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().expect("the program starts");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed:\n{errors}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn remove_variables(command: &mut Command, prefixes: &[&str]) {
    for (name, _) in std::env::vars_os() {
        if prefixes.iter().any(|p| name.to_string_lossy().starts_with(p)) {
            command.env_remove(name);
        }
    }
}

/// PostgreSQL refuses to run as root.
fn server_account() -> Option<(u32, u32)> {
    let id = |arguments: &[&str]| {
        let output = Command::new("id").args(arguments).output().ok()?;
        String::from_utf8_lossy(&output.stdout).trim().parse().ok()
    };
    (id(&["-u"]) == Some(0)).then(|| {
        ["postgres", "nobody"]
            .iter()
            .find_map(|name| id(&["-u", name]).zip(id(&["-g", name])))
            .expect("a user named postgres or nobody")
    })
}

/// Mirrors the installation under `root`, less our extension, and returns its `bin`.
fn relocate(server: &PgConfig, root: &Path) -> PathBuf {
    let mirror = |path: &Path| root.join(path.strip_prefix("/").unwrap());
    let bin = server.bin_dir().unwrap();
    let others = [server.pkglibdir(), server.sharedir(), server.extension_dir()];
    let directories = [vec![bin.clone()], others.map(Result::unwrap).to_vec()].concat();
    for directory in &directories {
        fs::create_dir_all(mirror(directory)).unwrap();
    }
    for program in RELOCATED.map(|name| bin.join(name)) {
        fs::copy(&program, mirror(&program)).unwrap();
    }
    for entry in directories.iter().flat_map(|d| fs::read_dir(d).unwrap()) {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_string_lossy();
        if !name.starts_with(env!("CARGO_PKG_NAME")) && !mirror(&path).exists() {
            symlink(&path, mirror(&path)).unwrap();
        }
    }
    let relocated = || {
        let answer = succeed(Command::new(mirror(&bin).join("pg_config")).arg("--pkglibdir"));
        Path::new(&answer).starts_with(root)
    };
    if !relocated() {
        for program in RELOCATED {
            prefix_paths(&mirror(&bin).join(program), &directories, root);
        }
    }
    // Installing goes wherever pg_config says: never let that be the real server.
    assert!(relocated(), "the server in {bin:?} cannot be relocated");
    mirror(&bin)
}

/// conda's builds do not look beside themselves. Its installer writes the paths into each program,
/// in fields padded with zeros, and we do the same to our copy.
fn prefix_paths(program: &Path, directories: &[PathBuf], root: &Path) {
    let root = root.as_os_str().as_bytes();
    let padding = vec![0; root.len() + 1];
    let mut file = Cursor::new(fs::read(program).unwrap());
    while file.skip_until(b'/').unwrap() > 0 {
        let start = file.position() as usize - 1;
        let field = &mut file.get_mut()[start..];
        for old in directories.iter().map(|d| d.as_os_str().as_bytes()) {
            if field.starts_with(old) && field[old.len()..].starts_with(&padding) {
                let new = [root, old].concat();
                field[..new.len()].copy_from_slice(&new);
                file.consume(new.len());
                break;
            }
        }
    }
    fs::write(program, file.into_inner()).unwrap();
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // Cargo set these for the test, and build scripts would take them for a change.
    remove_variables(&mut cargo, &["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"]);
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo
}

/// For `dev`, it builds with the flags and dependency features of `cargo test`, so only our crate is compiled.
fn install_extension(bin: &Path) {
    let mut cargo = cargo();
    cargo
        .args(["pgrx", "install", "--no-default-features", "--features"])
        .arg(format!("pg{MAJOR} pg_test"))
        .arg("--pg-config")
        .arg(bin.join("pg_config"));
    match std::env::var("VACUUM_EXT_TEST_PROFILE").as_deref() {
        Ok("release") => cargo.arg("--release"),
        Ok("dev") | Err(_) => cargo
            .env("PGRX_BUILD_FLAGS", concat!("--test ", env!("CARGO_CRATE_NAME")))
            .env("CARGO_PGRX_DISABLE_GC_SECTIONS_WORKAROUND", "1"),
        Ok(other) => panic!("the profile is dev or release, and not {other}"),
    };
    succeed(&mut cargo);
}
