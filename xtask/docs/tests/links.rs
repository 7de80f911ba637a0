//! Relative links, their anchors, and the README's table of pages.

use std::path::Path;

use xtask_docs::{Page, pages, root};

fn problem_of(link: &str, page: &Path) -> Option<&'static str> {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if link.contains("://") {
        None
    } else if file.starts_with('/') || !target.exists() {
        Some("leads to no file of the checkout")
    } else if !anchor.is_empty() && !Page::read(&target).anchors.iter().any(|it| it == anchor) {
        Some("leads to no heading")
    } else {
        None
    }
}

#[test]
fn every_relative_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        for (line, link) in Page::read(&page).links {
            let place = page.strip_prefix(root()).unwrap().display();
            broken
                .extend(problem_of(&link, &page).map(|it| format!("{place}:{line}: {link} {it}")));
        }
    }
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

#[test]
fn a_broken_link_is_found() {
    let problem_of = |link| problem_of(link, &root().join("README.md"));
    assert_eq!(problem_of("docs/architecture.md#architecture"), None);
    assert_eq!(problem_of("docs/absent.md"), Some("leads to no file of the checkout"));
    assert_eq!(problem_of("#absent"), Some("leads to no heading"));
}

#[test]
fn the_readme_links_to_every_page() {
    let pages = pages();
    let links = Page::read(&pages[0]).links;
    let is_linked = |page: &Path| links.iter().any(|(_, link)| root().join(link) == page);
    let unlisted: Vec<_> = pages[1..].iter().filter(|page| !is_linked(page)).collect();
    assert!(unlisted.is_empty(), "the README has no link to {unlisted:?}");
}
