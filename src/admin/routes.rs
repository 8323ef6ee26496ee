//! Each view is served twice: as a page, and under `/api` as JSON.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::views::{self, Download, Problem};
use super::{Admin, guard, metrics};
use crate::http::headers;
use crate::review::STYLE;
use crate::signing::{DIRECTORY_PATH, Directory};
use crate::target::{Origin, Scheme};
use crate::tls::ClientFiles;

const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

type Shared = State<Arc<Admin>>;

fn wants_json(uri: &Uri) -> bool {
    uri.path().starts_with("/api/")
}

fn show(uri: &Uri, view: &(impl Template + Serialize)) -> Response {
    if wants_json(uri) {
        return axum::Json(view).into_response();
    }
    match view.render() {
        Ok(page) => Html(page).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

fn show_problem(uri: &Uri, problem: Problem) -> Response {
    (problem.status, show(uri, &problem)).into_response()
}

fn show_result(uri: &Uri, view: Result<impl Template + Serialize, Problem>) -> Response {
    view.map_or_else(|problem| show_problem(uri, problem), |view| show(uri, &view))
}

/// The parameters of a request: its query string, a form, or a JSON object.
async fn parameters<P: DeserializeOwned>(request: Request) -> Result<P, Problem> {
    let query = request.uri().query().unwrap_or_default().to_owned();
    let body = axum::body::to_bytes(request.into_body(), 64 << 10).await.map_err(Problem::bad)?;
    match body.trim_ascii_start() {
        [] => serde_urlencoded::from_str(&query).map_err(Problem::bad),
        [b'{', ..] => serde_json::from_slice(&body).map_err(Problem::bad),
        form => serde_urlencoded::from_bytes(form).map_err(Problem::bad),
    }
}

/// Makes a handler of a function from parameters to a view. It may take a part of the path, or the headers, first.
macro_rules! view {
    ($make:path $(, $part:pat => $value:ident: $extractor:ty)?) => {
        async |State(admin): Shared, uri: Uri, $($part: $extractor,)? request: Request| {
            show_result(&uri, async { $make(admin, $($value,)? parameters(request).await?).await }.await)
        }
    };
}

/// Makes a handler of an action on a host. A browser is then sent to that host's page.
macro_rules! action {
    ($act:path) => {
        post(async |State(admin): Shared, uri: Uri, request: Request| {
            match async { $act(&admin, parameters(request).await?).await }.await {
                Ok(done) if wants_json(&uri) => axum::Json(done).into_response(),
                Ok(done) => Redirect::to(&views::host_path(&done.host.0)).into_response(),
                Err(problem) => show_problem(&uri, problem),
            }
        })
    };
}

/// Makes a handler of a function from part of the path to a file's name, type and content.
macro_rules! download {
    ($make:path) => {
        get(async |State(admin): Shared, uri: Uri, Path(name): Path<String>, request: Request| {
            match async { $make(admin, name, parameters(request).await?).await }.await {
                Ok(file) => attachment(file),
                Err(problem) => show_problem(&uri, problem),
            }
        })
    };
}

fn attachment(Download { name, content_type, content }: Download) -> Response {
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !".-".contains(c), "_");
    let disposition = format!("attachment; filename=\"{name}\"");
    ([(header::CONTENT_TYPE, content_type), (header::CONTENT_DISPOSITION, &disposition)], content)
        .into_response()
}

pub fn router(admin: Arc<Admin>) -> Router {
    let asset = |content_type: &'static str, content: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, content_type)], content))
    };
    let check = view!(views::check, headers => headers: HeaderMap);
    let mut router = Router::new();
    for (path, view) in [
        ("/overview", get(view!(views::overview))),
        ("/runs", get(view!(views::runs))),
        ("/runs/{id}", get(view!(views::run, Path(id) => id: Path<String>))),
        ("/hosts", get(view!(views::hosts))),
        ("/hosts/{host}", get(view!(views::host, Path(host) => host: Path<String>))),
        ("/crawlers", get(view!(views::crawlers))),
        ("/refusals", get(view!(views::refusals))),
        ("/records/{id}", get(view!(views::record, Path(id) => id: Path<String>))),
        ("/check", get(check).post(check)),
        ("/setup", get(view!(views::setup, headers => headers: HeaderMap))),
        ("/resume", action!(views::resume)),
        ("/deny", action!(views::deny)),
        ("/lift", action!(views::lift)),
    ] {
        router = router.route(path, view.clone()).route(&format!("/api{path}"), view);
    }
    router
        .route("/", get(view!(views::overview)))
        .route("/runs/{id}/lost.txt", download!(views::lost_urls))
        .route("/hosts/{host}/report.html", download!(views::owners_report))
        .route(
            "/hosts/{host}/{action}",
            get(view!(views::confirm, Path(path) => path: Path<(String, String)>)),
        )
        .route(DIRECTORY_PATH, get(key_directory))
        .route("/ca.pem", get(ca))
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/style.css", asset("text/css", STYLE))
        .route("/live.js", asset("text/javascript", include_str!("../../templates/admin/live.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("../../templates/admin/icon.svg")))
        .fallback(async |uri: Uri| show_problem(&uri, Problem::not_found("There is no such page.")))
        .layer(middleware::from_fn_with_state(admin.clone(), guarded))
        .with_state(admin)
}

async fn guarded(State(admin): Shared, request: Request, next: Next) -> Response {
    let checked = guard::check(&admin.gate.policy().settings.admin, &request);
    let mut response = match checked {
        Ok(()) => next.run(request).await,
        Err((status, why)) => (status, format!("{why}\n")).into_response(),
    };
    let needs_token = response.status() == StatusCode::UNAUTHORIZED;
    let mut set =
        |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
    set(header::CONTENT_SECURITY_POLICY, POLICY);
    set(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    if needs_token {
        set(header::WWW_AUTHENTICATE, "Basic realm=\"crawlgate admin\"");
    }
    response
        .headers_mut()
        .entry(header::CACHE_CONTROL)
        .or_insert(HeaderValue::from_static("no-store"));
    response
}

/// It is always signed for a `signature_agent`, so that no other name can pass the keys off as its own.
async fn key_directory(State(admin): Shared, fields: HeaderMap) -> Response {
    const VALID_FOR: Duration = Duration::from_hours(24);
    let settings = &admin.gate.policy().settings;
    let asked = ["x-forwarded-host", "host"]
        .map(|it| Origin::parse(Scheme::Https, headers::text(&fields, it)?).ok());
    let named = asked
        .iter()
        .flatten()
        .find_map(|origin| settings.signers().find(|it| it.agent == origin.as_str()));
    let first = settings.signers().next();
    let only = first.filter(|first| settings.signers().all(|it| it.agent == first.agent));
    let Some(signer) = named.or(only) else {
        return (
            StatusCode::NOT_FOUND,
            "Neither Host nor X-Forwarded-Host names a signature_agent of this gate.\n",
        )
            .into_response();
    };
    let Directory { headers, body } =
        Directory::new(&signer.agent, settings.signers(), Timestamp::now(), VALID_FOR);
    (headers, body).into_response()
}

async fn ca(State(admin): Shared) -> impl IntoResponse {
    let pem = ClientFiles::pem(&admin.gate.certificates.authority.chain[..1]);
    ([(header::CONTENT_TYPE, "application/x-pem-file")], pem)
}

async fn metrics(State(admin): Shared) -> impl IntoResponse {
    let text = metrics::render(&admin).expect("the names are valid and distinct");
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn ready(State(admin): Shared) -> (StatusCode, String) {
    match admin.readiness_problems().join("\n") {
        none if none.is_empty() => (StatusCode::OK, "ready\n".into()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems + "\n"),
    }
}
