//! A sample repository, and a git server on HTTPS that requires a token.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use codec::Secret;
use net::tls::{ServerTls, TlsFiles};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use worker_proxy::{GitServer, Repository};

/// The token that [`HttpsGitServer`] accepts.
pub const GIT_TOKEN: &str = "git-token-0123456789abcdef";

/// Runs a shell script in `directory`, with no user's git configuration, and returns its standard output.
#[track_caller]
pub fn run_shell(directory: &Path, script: &str) -> String {
    let mut command = std::process::Command::new("sh");
    command.args(["-ec", script]).current_dir(directory).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("HOME", "/dev/null"), ("EMAIL", "dev@example.com")]);
    let output = command.envs([("GIT_AUTHOR_NAME", "Dev"), ("GIT_COMMITTER_NAME", "Dev")]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

/// A repository in which `sh test.sh` fails, because `add.sh` subtracts.
pub struct SampleRepository(TempDir);

impl SampleRepository {
    /// Creates a repository with two commits on `main`.
    pub fn new() -> Self {
        Self::with_init_options("")
    }

    pub fn with_init_options(options: &str) -> Self {
        let sample = Self(tempfile::Builder::new().prefix("turnbridge-sample-").tempdir().unwrap());
        std::fs::create_dir(sample.path()).unwrap();
        sample.run_shell(&format!(
            r#"git init -q -b main --template= {options}
            echo out/ >.gitignore
            git add -A && git commit -qm First
            echo 'echo $(($1 - $2))' >add.sh
            echo 'mkdir -p out && sh add.sh 2 3 >out/sum && grep -qx 5 out/sum && echo "tests pass"' >test.sh
            git add -A && git commit -qm Second"#
        ));
        sample
    }

    /// The repository's top directory.
    pub fn path(&self) -> PathBuf {
        self.get_sibling_path("sample")
    }

    /// A path next to the repository, which is removed with it.
    pub fn get_sibling_path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    #[track_caller]
    pub fn run_shell(&self, script: &str) -> String {
        run_shell(&self.path(), script)
    }

    pub fn open_repository(&self) -> Repository {
        Repository::open(self.path()).unwrap()
    }
}

impl Default for SampleRepository {
    fn default() -> Self {
        Self::new()
    }
}

/// Git's own `http-backend` behind TLS and Basic authentication, with a bare copy of a sample.
pub struct HttpsGitServer {
    pub url: String,
    directory: TempDir,
    _server: AbortOnDropHandle<()>,
}

impl HttpsGitServer {
    pub async fn start(sample: &SampleRepository) -> Self {
        Self::start_at(Ipv4Addr::LOCALHOST, sample).await
    }

    /// Starts the server on the local address `ip`, so that pods can reach it.
    pub async fn start_at(ip: Ipv4Addr, sample: &SampleRepository) -> Self {
        let directory = tempfile::tempdir().unwrap();
        run_shell(
            directory.path(),
            &format!("git clone -q --bare --template= '{}' sample.git", sample.path().display()),
        );
        let identity = rcgen::generate_simple_self_signed([ip.to_string()]).unwrap();
        let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
        TlsFiles { peer_ca: certificate.clone(), certificate, key }.write(&directory.path().join("tls")).unwrap();
        let tls = ServerTls::load_without_client_auth(&directory.path().join("tls")).unwrap();

        let listener = TcpListener::bind((ip, 0)).await.unwrap();
        let url = format!("https://{}/sample.git", listener.local_addr().unwrap());
        let app = Router::new().fallback(run_http_backend).with_state(Arc::new(directory.path().to_owned()));
        let app = app.layer(DefaultBodyLimit::disable());
        let server = net::server::serve(listener, Some(tls), Default::default(), app, std::future::pending::<()>());
        Self { url, directory, _server: AbortOnDropHandle::new(tokio::spawn(server)) }
    }

    /// The certificate that clients must trust.
    pub fn ca_file(&self) -> PathBuf {
        self.directory.path().join("tls/ca.crt")
    }

    /// Returns the worker's configuration for this server, with [`GIT_TOKEN`] and the CA file.
    pub fn to_git_server(&self) -> GitServer {
        GitServer::new(&self.url).unwrap().with_token(Some(Secret::new(GIT_TOKEN))).with_ca_file(Some(self.ca_file()))
    }

    /// Runs a script in the server's repository.
    #[track_caller]
    pub fn run_shell(&self, script: &str) -> String {
        run_shell(&self.directory.path().join("sample.git"), script)
    }
}

async fn run_http_backend(
    State(project_root): State<Arc<PathBuf>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let get_header = |name| headers.get(name).map_or("", |value| value.to_str().unwrap());
    if get_header("authorization") != format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{GIT_TOKEN}")))
    {
        return (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic realm=\"git\"")]).into_response();
    }
    let mut command = tokio::process::Command::new("git");
    command.arg("http-backend").env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.env("GIT_PROJECT_ROOT", &*project_root).env("CONTENT_LENGTH", body.len().to_string()).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "worker"),
        ("REQUEST_METHOD", method.as_str()),
        ("PATH_INFO", uri.path()),
        ("QUERY_STRING", uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", get_header("content-type")),
        ("HTTP_CONTENT_ENCODING", get_header("content-encoding")),
        ("GIT_PROTOCOL", get_header("git-protocol")),
    ]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let (_, output) = tokio::join!(async move { stdin.write_all(&body).await }, child.wait_with_output());

    let mut head = Bytes::from(output.unwrap().stdout);
    let content = head.split_off(head.windows(4).position(|window| window == b"\r\n\r\n").unwrap() + 4);
    let mut response = Response::builder();
    for (name, value) in str::from_utf8(&head).unwrap().lines().filter_map(|line| line.split_once(": ")) {
        response = if name == "Status" { response.status(&value[..3]) } else { response.header(name, value) };
    }
    response.body(content.into()).unwrap()
}
