//! The table of build manifests, and the test command that each implies.

use serde_json::Value;

/// The `test` script that `npm init` writes for a package without tests.
const NPM_PLACEHOLDER_SCRIPT: &str = r#"echo "Error: no test specified" && exit 1"#;

/// One row of [`BUILD_SYSTEMS`].
pub(super) struct BuildSystem {
    /// The names of its manifest. The first that exists at the repository's root is used.
    pub manifest_names: &'static [&'static str],
    /// Returns `None` if the manifest defines no tests.
    pub get_test_command: fn(&Manifest<'_>) -> Option<&'static str>,
}

/// A manifest at the root of a repository.
pub(super) struct Manifest<'a> {
    pub text: &'a str,
    /// The names of all files and directories at the root.
    pub root_entries: &'a [String],
}

/// The supported build systems, in order of precedence.
pub(super) const BUILD_SYSTEMS: &[BuildSystem] = &[
    BuildSystem { manifest_names: &["Cargo.toml"], get_test_command: |_| Some("cargo test --workspace") },
    BuildSystem { manifest_names: &["package.json"], get_test_command: get_node_test_command },
    BuildSystem {
        manifest_names: &["pytest.ini", "pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "conftest.py"],
        get_test_command: |_| Some("python3 -m pytest"),
    },
    BuildSystem { manifest_names: &["go.mod"], get_test_command: |_| Some("go test ./...") },
    BuildSystem {
        manifest_names: &["pom.xml"],
        get_test_command: |manifest| {
            Some(if manifest.has_sibling("mvnw") { "./mvnw test --batch-mode" } else { "mvn test --batch-mode" })
        },
    },
    BuildSystem {
        manifest_names: &["build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts"],
        get_test_command: |manifest| {
            Some(if manifest.has_sibling("gradlew") { "./gradlew test" } else { "gradle test" })
        },
    },
    BuildSystem { manifest_names: &["GNUmakefile", "makefile", "Makefile"], get_test_command: get_make_test_command },
];

impl Manifest<'_> {
    fn has_sibling(&self, name: &str) -> bool {
        self.root_entries.iter().any(|entry| entry == name)
    }
}

fn get_node_test_command(manifest: &Manifest<'_>) -> Option<&'static str> {
    let package: Value = serde_json::from_str(manifest.text).ok()?;
    package["scripts"]["test"].as_str().filter(|script| !["", NPM_PLACEHOLDER_SCRIPT].contains(&script.trim()))?;
    let package_manager = package["packageManager"].as_str().and_then(|specifier| specifier.split('@').next());
    Some(match package_manager {
        Some("pnpm") => "pnpm test",
        Some("yarn") => "yarn test",
        None if manifest.has_sibling("pnpm-lock.yaml") => "pnpm test",
        None if manifest.has_sibling("yarn.lock") => "yarn test",
        _ => "npm test",
    })
}

fn get_make_test_command(manifest: &Manifest<'_>) -> Option<&'static str> {
    let text = manifest.text.replace("\r\n", "\n").replace("\\\n", " ");
    let rules: Vec<_> = text.lines().filter_map(parse_make_rule).collect();
    let contains_test = |names: &str| names.split_whitespace().any(|name| name == "test");
    rules.iter().find(|(targets, _)| contains_test(targets))?;
    let is_phony =
        rules.iter().any(|(targets, prerequisites)| targets.trim() == ".PHONY" && contains_test(prerequisites));
    // Otherwise make would skip the recipe and succeed if a path named `test` exists, which the worker can create.
    Some(if is_phony { "make test" } else { "make test --eval='.PHONY: test'" })
}

/// Splits a rule into its targets and prerequisites. Returns `None` for a recipe, a comment or an assignment.
fn parse_make_rule(line: &str) -> Option<(&str, &str)> {
    let rule = line.split(['#', ';']).next()?;
    rule.split_once(':').filter(|_| !rule.starts_with('\t') && !rule.contains('='))
}
