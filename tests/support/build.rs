//! Builds the library and the test programs, each once.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use super::Scenario;

/// The top of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// A folder under `target/` for what tests make.
pub fn scratch() -> &'static Path {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    fs::create_dir_all(folder).unwrap();
    folder
}

/// The Rust target under test, if it is not the host.
pub fn target() -> Option<String> {
    env::var("GUARDER_TEST_TARGET").ok()
}

/// Runs `cargo build --release` with more arguments, and returns the folder of its products.
pub fn cargo(arguments: &[&str]) -> PathBuf {
    // Cargo holds no lock while tests run, so this shares the work of a plain release build.
    cargo_in(root(), scratch().parent().unwrap(), "release", arguments)
}

fn cargo_in(package: &Path, folder: &Path, profile: &str, arguments: &[&str]) -> PathBuf {
    let mut cargo = Command::new(env::var("CARGO").unwrap_or("cargo".into()));
    let mut folder = folder.to_owned();
    if let Some(toolchain) = env::var_os("GUARDER_TEST_TOOLCHAIN") {
        cargo.env("RUSTC", Path::new(&toolchain).join("bin/rustc"));
        folder.push("cross");
    }
    cargo
        .current_dir(package)
        .args(["build", "--profile", profile]);
    cargo.args(arguments).arg("--target-dir").arg(&folder);
    cargo.args(target().map(|target| format!("--target={target}")));
    must_succeed(&mut cargo);
    let products = if profile == "dev" { "debug" } else { profile };
    folder.join(target().unwrap_or_default()).join(products)
}

/// The path of an up-to-date `libguarder.so`.
pub fn library() -> &'static Path {
    static LIBRARY: OnceLock<PathBuf> = OnceLock::new();
    LIBRARY.get_or_init(|| match env::var_os("GUARDER_TEST_LIBRARY") {
        Some(given) => fs::canonicalize(given).unwrap(),
        None => cargo(&["--package=guarder-ffi"]).join("libguarder.so"),
    })
}

/// The path of an up-to-date `libguarder.a`.
pub fn archive() -> &'static Path {
    static ARCHIVE: OnceLock<PathBuf> = OnceLock::new();
    ARCHIVE.get_or_init(|| cargo(&["--package=guarder-archive"]).join("libguarder.a"))
}

/// Builds a Rust file of `tests/programs/` as it would be shipped: optimised whole, and stripped.
/// `kind` is `bin` or `cdylib`. Returns the path of the product.
pub fn dependent(name: &str, kind: &str, features: &[&str]) -> PathBuf {
    let source = root().join(format!("tests/programs/{name}.rs"));
    let release = "{ lto = true, strip = true }";
    user_package(&source, kind, features, release, "release")
}

/// Builds a Rust program under Cargo's `release` or `dev` profile, with line numbers in either.
pub fn debuggable(source: &str, profile: &str) -> PathBuf {
    let release = "{ debug = 'limited' }";
    user_package(&root().join(source), "bin", &[], release, profile)
}

/// Builds a crate outside the workspace that depends on guarder, with `release` as that profile.
fn user_package(
    source: &Path,
    kind: &str,
    features: &[&str],
    release: &str,
    profile: &str,
) -> PathBuf {
    let name = source.file_stem().unwrap().to_str().unwrap();
    let (root, folder) = (root(), scratch().join(name));
    let (section, product) = match kind {
        "bin" => (format!("[[bin]]\nname = {name:?}"), name.to_owned()),
        _ => (
            format!("[lib]\ncrate-type = [{kind:?}]"),
            format!("lib{name}.so"),
        ),
    };
    let manifest = format!(
        "package = {{ name = {name:?}, edition = '2024' }}
        dependencies.guarder = {{ path = {root:?}, features = {features:?} }}
        profile.release = {release}
        workspace = {{}}
        {section}
        path = {source:?}"
    );
    fs::create_dir_all(&folder).unwrap();
    let lock = fs::File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    fs::copy(root.join("Cargo.lock"), folder.join("Cargo.lock")).unwrap();
    let products = scratch().join("dependents");
    cargo_in(&folder, &products, profile, &["--offline"]).join(product)
}

/// A C or C++ file of `tests/programs/`.
pub fn program(file: &str) -> Program {
    Program {
        source: root().join("tests/programs").join(file),
        flags: Vec::new(),
    }
}

/// A source file and how to compile it.
#[derive(Clone, Hash)]
pub struct Program {
    source: PathBuf,
    flags: Vec<String>,
}

impl Program {
    /// Adds compiler or linker flags. They come last, so they override the usual ones.
    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|&flag| flag.into()));
        self
    }

    /// Links the program to `libguarder.so`, as one that calls `guarder.h` must be.
    pub fn linked(self) -> Self {
        let folder = library().parent().unwrap().display();
        let (search, rpath) = (format!("-L{folder}"), format!("-Wl,-rpath,{folder}"));
        self.flags(&[&search, &rpath, "-lguarder"])
    }

    /// The program with `case` as its first argument, and guarder preloaded.
    pub fn case(&self, case: &str) -> Scenario {
        super::command(self.build()).arg(case)
    }

    /// Compiles the program, unless that was done before, and returns its path.
    pub fn build(&self) -> PathBuf {
        let mut compiler = self.compiler();
        let stem = self.source.file_stem().unwrap().display();
        let built = scratch().join(format!("{stem}-{:016x}", self.fingerprint(&compiler)));
        let lock = fs::File::create(built.with_extension("lock")).unwrap();
        lock.lock().unwrap();
        if !built.exists() {
            let unfinished = built.with_extension("part");
            must_succeed(compiler.arg("-o").arg(&unfinished));
            fs::rename(unfinished, &built).unwrap();
        }
        built
    }

    fn compiler(&self) -> Command {
        let (variable, usual, cross, standard) = match self.source.extension() {
            Some(extension) if extension == "c" => ("CC", "cc", "gcc", "-std=gnu11"),
            _ => ("CXX", "c++", "g++", "-std=gnu++17"),
        };
        let mut compiler = Command::new(match target() {
            Some(target) => format!("{}-{cross}", target.replace("-unknown", "")),
            None => env::var(variable).unwrap_or(usual.into()),
        });
        // Without `-fno-builtin` the compiler removes the very calls under test.
        compiler.args([standard, "-O1", "-g", "-w", "-fno-builtin", "-D_GNU_SOURCE"]);
        compiler.args(["-U_FORTIFY_SOURCE", "-pthread", "-rdynamic"]);
        compiler.args(include_folders().map(|folder| format!("-I{}", folder.display())));
        compiler.arg(&self.source).args(&self.flags);
        compiler.args(["-lm", "-ldl"]);
        compiler
    }

    /// Changes with the command, the source, any header, and any file named among the flags.
    fn fingerprint(&self, compiler: &Command) -> u64 {
        let headers = include_folders()
            .into_iter()
            .flat_map(|folder| fs::read_dir(folder).into_iter().flatten())
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension().is_some_and(|extension| extension == "h"));
        let named = self.flags.iter().map(PathBuf::from);
        let mut hasher = DefaultHasher::new();
        format!("{compiler:?}").hash(&mut hasher);
        for input in headers.chain(named).chain([self.source.clone()]) {
            let modified = fs::metadata(input).and_then(|file| file.modified());
            modified.ok().hash(&mut hasher);
        }
        hasher.finish()
    }
}

fn include_folders() -> [PathBuf; 2] {
    ["tests/programs", "ffi/include"].map(|folder| root().join(folder))
}

fn must_succeed(command: &mut Command) {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}\n{stderr}");
}
