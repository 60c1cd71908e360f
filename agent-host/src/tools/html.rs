//! Converts HTML to plain text for the model.

use html5gum::{StartTag, Token, Tokenizer, naive_next_state};

/// Elements that are rendered on lines of their own.
const BLOCK_ELEMENTS: [&str; 26] = [
    "article",
    "aside",
    "blockquote",
    "br",
    "dd",
    "div",
    "dt",
    "footer",
    "h1",
    "h2",
    "h3",
    "h4",
    "h5",
    "h6",
    "header",
    "hr",
    "li",
    "main",
    "nav",
    "ol",
    "p",
    "pre",
    "section",
    "table",
    "tr",
    "ul",
];
/// Raw-text elements whose content is not rendered.
const HIDDEN_ELEMENTS: [&str; 4] = ["iframe", "noembed", "script", "style"];

/// Returns the visible text of `html`, with the target of each link in brackets before the link's text.
pub(super) fn convert_html_to_text(html: &str) -> String {
    let mut tokenizer = Tokenizer::new(html);
    let mut writer = TextWriter::default();
    while let Some(Ok(token)) = tokenizer.next() {
        match token {
            Token::StartTag(tag) => {
                // As in a browser without scripting, `noscript` contains markup. Only SVG honours a self-closing tag.
                let is_empty = tag.self_closing && (writer.svg_depth > 0 || tag.name.as_slice() == b"svg");
                if let Some(state) =
                    naive_next_state(&tag.name).filter(|_| !is_empty && tag.name.as_slice() != b"noscript")
                {
                    tokenizer.set_state(state);
                }
                if !is_empty {
                    writer.open_element(&tag);
                }
            }
            Token::EndTag(tag) => writer.close_element(&String::from_utf8_lossy(&tag.name)),
            Token::String(text) => writer.write_text(&String::from_utf8_lossy(&text)),
            _ => {}
        }
    }
    let mut lines: Vec<_> = writer.text.trim().lines().map(str::trim_end).collect();
    lines.dedup_by(|line, previous| line.is_empty() && previous.is_empty());
    lines.join("\n")
}

#[derive(Default)]
struct TextWriter {
    text: String,
    svg_depth: usize,
    is_in_hidden_element: bool,
}

impl TextWriter {
    fn open_element(&mut self, tag: &StartTag<()>) {
        match &*String::from_utf8_lossy(&tag.name) {
            "svg" => self.svg_depth += 1,
            "a" => {
                let href = tag.attributes.get(b"href".as_slice()).map(|href| String::from_utf8_lossy(href));
                if let Some(href) = href.filter(|href| !href.is_empty() && !href.starts_with('#')) {
                    self.write_text(&format!("[{href}] "));
                }
            }
            "td" | "th" if !self.text.ends_with('\n') => self.write_text("\t"),
            name if HIDDEN_ELEMENTS.contains(&name) => self.is_in_hidden_element = true,
            name if BLOCK_ELEMENTS.contains(&name) => {
                // An HTML block closes an `svg` element whose end tag is missing.
                self.svg_depth = 0;
                self.end_line();
            }
            _ => {}
        }
    }

    fn close_element(&mut self, name: &str) {
        // The first end tag after raw text is the one of its element.
        self.is_in_hidden_element = false;
        if name == "svg" {
            self.svg_depth = self.svg_depth.saturating_sub(1);
        } else if BLOCK_ELEMENTS.contains(&name) || (name == "title" && self.svg_depth == 0) {
            self.svg_depth = 0;
            self.end_line();
        }
    }

    fn write_text(&mut self, text: &str) {
        if self.svg_depth == 0 && !self.is_in_hidden_element {
            self.text.push_str(&text.replace('\u{a0}', " "));
        }
    }

    fn end_line(&mut self) {
        if !self.text.ends_with('\n') {
            self.text.push('\n');
        }
    }
}
