//! `web_fetch`, against a server on loopback.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::Router;
use axum::extract::Path;
use axum::response::{Html, Redirect};
use axum::routing::get;
use serde_json::json;
use tokio::sync::Barrier;

use crate::fixture::*;

const HTML_PAGE: &str =
    r#"<!doctype html><script>if (a<b) {}</script><h1>Vec&lt;T&gt; &amp; co</h1>See <a href="/more">more</a>."#;

async fn start_fetch_agent(flags: &[&str]) -> TestAgent {
    TestAgent::start_with(flags, |config| {
        allow_network_and_previews(config);
        config.auto_approve_tools = true;
    })
    .await
}

#[tokio::test]
async fn private_addresses_are_refused_unless_the_operator_lists_them() {
    let request_count = Arc::new(AtomicUsize::new(0));
    let counter = request_count.clone();
    let private_port =
        start_server(Router::new().fallback(async move || counter.fetch_add(1, Relaxed).to_string())).await;
    let redirect_port =
        start_server(Router::new().fallback(async move || Redirect::to(&format!("http://127.0.0.1:{private_port}/"))))
            .await;
    let call_web_fetch =
        async |agent: &TestAgent, url: String| agent.call_tool("web_fetch", json!({ "url": url })).await;

    let agent = start_fetch_agent(&[]).await;
    for host in ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"] {
        assert_contains(
            call_web_fetch(&agent, format!("http://{host}:{private_port}/")).await.unwrap_err(),
            "AGENT_HOST_FETCH_ALLOW",
        );
    }
    assert_contains(
        call_web_fetch(&agent, format!("file://{}", agent.resolve_path("f").display())).await.unwrap_err(),
        "only http and https",
    );
    let hostname_agent = start_fetch_agent(&["--fetch-allow", "localhost"]).await;
    assert_contains(
        call_web_fetch(&hostname_agent, format!("http://localhost:{redirect_port}/")).await.unwrap_err(),
        "127.0.0.1 is a private",
    );
    assert_eq!(request_count.load(Relaxed), 0);

    let cidr_agent = start_fetch_agent(&["--fetch-allow", "127.0.0.0/8"]).await;
    assert_eq!(call_web_fetch(&cidr_agent, format!("http://localhost:{redirect_port}/")).await.unwrap(), "0");
}

#[tokio::test]
async fn responses_are_bounded_and_failures_name_their_cause() {
    let stream_endless_body =
        async || axum::body::Body::from_stream(futures::stream::repeat(Ok::<_, String>("text ".repeat(100))));
    let routes = Router::new()
        .route("/endless", get(stream_endless_body))
        .route("/page", get(async || Html(HTML_PAGE)))
        .route("/binary", get(async || "\0"))
        .route("/loop", get(async || Redirect::to("/loop")));
    let port = start_server(routes).await;
    let agent = start_fetch_agent(&["--fetch-allow", "127.0.0.1"]).await;
    let call_web_fetch = async |path: &str| {
        agent.call_tool("web_fetch", json!({ "url": format!("http://127.0.0.1:{port}{path}") })).await
    };
    assert_contains(call_web_fetch("/endless").await.unwrap(), "[the rest is cut off]");
    assert_eq!(call_web_fetch("/page").await.unwrap(), "Vec<T> & co\nSee [/more] more.");
    for (path, cause) in [("/binary", "binary"), ("/loop", "too many redirects"), ("/missing", "404")] {
        assert_contains(call_web_fetch(path).await.unwrap_err(), cause);
    }
}

#[tokio::test]
async fn read_only_calls_run_concurrently_and_their_results_keep_their_order() {
    let barrier = Arc::new(Barrier::new(3));
    let wait_at_barrier = async move |Path(name): Path<String>| {
        barrier.wait().await;
        name
    };
    let port = start_server(Router::new().route("/{name}", get(wait_at_barrier))).await;
    let agent = start_fetch_agent(&["--fetch-allow", "127.0.0.1"]).await;
    let calls = ["a", "b", "c"].map(|name| ("web_fetch", json!({ "url": format!("http://127.0.0.1:{port}/{name}") })));
    finish_turn(agent.start_turn(&calls).await).await;
    assert_eq!(agent.model.get_last_request().get_tool_results(), ["a", "b", "c"]);
}

#[tokio::test]
async fn html_is_reduced_to_its_visible_text() {
    const HTML_TO_TEXT_CASES: [(&str, &str); 12] = [
        ("<p>a<svg-icon name=x></svg-icon>b</p>c", "ab\nc"),
        ("a<svg/>b<SVG viewBox='0 0 1 1' />c", "abc"),
        ("a<svg><title>t</title><svg><style/></svg><text>t</text></svg>b", "ab"),
        ("a<svg><path d=x><p>b", "a\nb"),
        ("a<script-loader>b</script-loader><style-guide>c", "abc"),
        ("a<script>'<!--' + '</p><svg>'</script>b<style>a>b{}</style>c", "abc"),
        ("a<!-- <script> -->b<img alt='<svg>'>c", "abc"),
        ("<title>a &lt; b</title><noscript><b>c</b></noscript>", "a < b\nc"),
        ("&eacute;&#8212;&#x1F980;&amp;lt;&nbsp;1 < 2", "é—🦀&lt; 1 < 2"),
        ("<a class=x href='/a?b&amp;c'>a</a> <a href=#top>b</a>", "[/a?b&c] a b"),
        ("<ul><li>a<li>b</ul><table><tr><td>c<td>d</table>", "a\nb\nc\td"),
        ("<pre>a\n  b\n\n\n\nc</pre>", "a\n  b\n\nc"),
    ];
    let get_page = async |Path(index): Path<usize>| Html(HTML_TO_TEXT_CASES[index].0);
    let port = start_server(Router::new().route("/{index}", get(get_page))).await;
    let agent = start_fetch_agent(&["--fetch-allow", "127.0.0.1"]).await;
    for (index, (html, expected)) in HTML_TO_TEXT_CASES.into_iter().enumerate() {
        let result = agent.call_tool("web_fetch", json!({ "url": format!("http://127.0.0.1:{port}/{index}") })).await;
        assert_eq!(result.as_deref(), Ok(expected), "{html}");
    }
}
