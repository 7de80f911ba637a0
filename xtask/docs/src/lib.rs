//! Reads the README and every page of docs/.

mod files;

use std::fs;
use std::path::Path;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

pub use files::{pages, root};

/// What the tests need of one page.
#[derive(Default)]
pub struct Page {
    /// Each block of Rust, with the line of its opening fence.
    pub blocks: Vec<(usize, String)>,
    /// The target of each link and image, with its line.
    pub links: Vec<(usize, String)>,
    /// The anchor of each heading, as GitHub names it.
    pub anchors: Vec<String>,
}

impl Page {
    /// Reads the page at `path`.
    pub fn read(path: &Path) -> Self {
        let text = fs::read_to_string(path);
        Self::of(&text.unwrap_or_else(|error| panic!("cannot read {path:?}: {error}")))
    }

    fn of(text: &str) -> Self {
        let (mut page, mut words) = (Self::default(), String::new());
        let mut is_rust = false;
        for (event, place) in Parser::new_ext(text, Options::ENABLE_TABLES).into_offset_iter() {
            let line = || 1 + text[..place.start].matches('\n').count();
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push((line(), dest_url.into_string()));
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(label))) => {
                    is_rust = matches!(label.split([',', ' ']).next(), Some("rust" | "rs"));
                    words.clear();
                }
                Event::Start(Tag::Heading { .. }) => words.clear(),
                Event::Text(text) | Event::Code(text) => words += &text,
                Event::End(TagEnd::CodeBlock) if std::mem::take(&mut is_rust) => {
                    page.blocks.push((line(), words.clone()));
                }
                Event::End(TagEnd::Heading(_)) => page.add_anchor(&words),
                _ => {}
            }
        }
        page
    }

    fn add_anchor(&mut self, heading: &str) {
        let is_kept = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
        let first: String =
            heading.to_lowercase().replace(' ', "-").chars().filter(is_kept).collect();
        let mut names = std::iter::once(first.clone()).chain((1..).map(|n| format!("{first}-{n}")));
        self.anchors.extend(names.find(|name| !self.anchors.contains(name)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_links_and_anchors_are_found() {
        let page = Page::of(
            "# Burn's `data` loader\n\n```sh\n[no](link)\n```\n\n```rust,ignore\nlet a = 1;\n```\n\n\
             | A |\n|---|\n| [b](b.md#c) ![d](d.svg) |\n\n## Limits\n### Limits\n",
        );

        assert_eq!(page.blocks, [(7, "let a = 1;\n".to_owned())]);
        assert_eq!(page.links, [(13, "b.md#c".to_owned()), (13, "d.svg".to_owned())]);
        assert_eq!(page.anchors, ["burns-data-loader", "limits", "limits-1"]);
    }
}
