//! `glob` and `grep_search`.

use serde_json::json;

use crate::fixture::*;

const NO_MATCHES_MESSAGE: &str = "[no matches; files that git ignores are left out]";

#[tokio::test]
async fn search_follows_ignore_rules_and_accepts_common_pattern_variants() {
    let agent = TestAgent::start().await;
    agent.write_file(".gitignore", "\u{feff}target/\r\n*.log\r\n/top\r\nsrc/deep/made.rs\r\n");
    agent.write_file("src/.gitignore", "!kept.log\n/local\n");
    for name in [".git/config", "target/a.rs", "a.log", "top", "src/local", "src/deep/made.rs", "src/deep/b.log"] {
        agent.write_file(name, "needle ignored\n");
    }
    for name in [".ci/run", "src/kept.log", "src/top", "src/deep/local"] {
        agent.write_file(name, "needle\n");
    }
    agent.write_file("src/main.rs", "// a.b\r\nfn main() {}\r\n// axb\r\n");
    agent.write_file("src/deep/wide.rs", b"\xff\xfeF\0N\0");
    agent.write_file("image", b"needle\0");
    let cases = [
        ("glob", json!({"pattern": "*.rs"}), "src/deep/wide.rs\nsrc/main.rs"),
        ("glob", json!({"pattern": "./src/*.{rs,log}"}), "src/kept.log\nsrc/main.rs"),
        ("glob", json!({"pattern": agent.resolve_path("src/*.rs")}), "src/main.rs"),
        ("glob", json!({"pattern": "deep/*", "path": "src"}), "src/deep/local\nsrc/deep/wide.rs"),
        ("glob", json!({"pattern": "src/deep/*.rs", "path": "src"}), "src/deep/wide.rs"),
        ("glob", json!({"pattern": "src/**/*.log"}), "src/kept.log"),
        ("glob", json!({"pattern": "{.ci,src/deep}/[rl]*"}), ".ci/run\nsrc/deep/local"),
        ("glob", json!({"pattern": "target/*"}), NO_MATCHES_MESSAGE),
        ("grep_search", json!({"pattern": "needle", "path": "a.log", "include_pattern": "*.rs"}), NO_MATCHES_MESSAGE),
        ("glob", json!({"pattern": "*", "path": "target"}), "target/a.rs"),
        (
            "grep_search",
            json!({"pattern": "needle"}),
            ".ci/run:1:needle\nsrc/deep/local:1:needle\nsrc/kept.log:1:needle\nsrc/top:1:needle",
        ),
        ("grep_search", json!({"pattern": "needle", "include_pattern": "*.log"}), "src/kept.log:1:needle"),
        ("grep_search", json!({"pattern": "needle", "path": "a.log"}), "a.log:1:needle ignored"),
        ("grep_search", json!({"pattern": "main("}), "src/main.rs:2:fn main() {}"),
        ("grep_search", json!({"pattern": "a.b$"}), "src/main.rs:1:// a.b\nsrc/main.rs:3:// axb"),
        ("grep_search", json!({"pattern": "a.b", "is_regex": false}), "src/main.rs:1:// a.b"),
        ("grep_search", json!({"pattern": "^fn$", "ignore_case": true}), "src/deep/wide.rs:1:FN"),
    ];
    for (tool, arguments, expected) in cases {
        assert_eq!(agent.call_tool(tool, arguments.clone()).await.as_deref(), Ok(expected), "{arguments}");
    }
    assert_contains(
        agent.call_tool("grep_search", json!({"pattern": "(", "is_regex": true})).await.unwrap_err(),
        "Invalid pattern",
    );
    assert_contains(agent.call_tool("grep_search", json!({"pattern": "need(?=le)"})).await.unwrap(), "look-around");
    assert_contains(agent.call_tool("glob", json!({"pattern": "[a"})).await.unwrap_err(), "Invalid glob");
}

#[tokio::test]
async fn a_limited_search_returns_the_first_results_in_path_order() {
    let agent = TestAgent::start().await;
    let names: Vec<_> = (0..900).map(|index| format!("{}/{index:03}", index / 300)).collect();
    names.iter().for_each(|name| agent.write_file(name, "hit\n"));
    agent.write_file("large", format!("{}\nhit{}\n", "miss\n".repeat(100_000), "!".repeat(1000)));
    for limit in [1, 129, 700] {
        let search_output =
            agent.call_tool("grep_search", json!({ "pattern": "hit", "max_results": limit })).await.unwrap();
        let (lines, truncation_note) = search_output.rsplit_once('\n').unwrap();
        assert!(lines.lines().eq(names[..limit].iter().map(|name| format!("{name}:1:hit"))));
        assert_contains(truncation_note, &format!("more than these {limit}"));
    }
    let search_output = agent.call_tool("grep_search", json!({ "pattern": "hit!" })).await.unwrap();
    assert_eq!(search_output, format!("large:100002:hit{} [...]", "!".repeat(397)));
}
