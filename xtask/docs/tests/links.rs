//! Relative links, their anchors, and the book's table of contents.

use std::path::{Component, Path, PathBuf};

use xtask_docs::{Page, pages, root};

fn book() -> PathBuf {
    root().join("docs")
}

fn summary() -> PathBuf {
    book().join("SUMMARY.md")
}

/// Whether `file`, as a link on `page`, climbs out of the book's folder, which is all that mdBook
/// publishes.
fn leaves_book(file: &str, page: &Path) -> bool {
    let climbs = Path::new(file).components().filter(|it| *it == Component::ParentDir).count();
    page.strip_prefix(book()).is_ok_and(|inside| climbs >= inside.components().count())
}

fn problem_of(link: &str, page: &Path) -> Option<&'static str> {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if link.contains("://") {
        None
    } else if file.starts_with('/') || !target.exists() {
        Some("leads to no file of the checkout")
    } else if leaves_book(file, page) {
        Some("leads out of the book")
    } else if file.ends_with("README.md") && page.starts_with(book()) && page != summary() {
        Some("leads to a page that mdBook renames to index.html")
    } else if !anchor.is_empty() && !Page::read(&target).anchors.iter().any(|it| it == anchor) {
        Some("leads to no heading")
    } else {
        None
    }
}

#[test]
fn every_relative_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    let others = ["CHANGELOG.md", "CONTRIBUTING.md"].map(|name| root().join(name));
    for page in pages().into_iter().chain(others) {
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
fn a_link_that_would_break_only_in_the_book_is_found() {
    let problem_of = |link| problem_of(link, &book().join("tutorial.md"));
    assert_eq!(problem_of("installing.md#features"), None);
    assert_eq!(problem_of("../Cargo.toml"), Some("leads out of the book"));
    assert_eq!(problem_of("README.md"), Some("leads to a page that mdBook renames to index.html"));
}

#[test]
fn the_summary_lists_every_page() {
    let links = Page::read(&summary()).links;
    let is_listed = |page: &Path| links.iter().any(|(_, link)| book().join(link) == page);
    let mut unlisted = pages();
    unlisted.retain(|page| page.starts_with(book()) && *page != summary() && !is_listed(page));
    assert!(unlisted.is_empty(), "docs/SUMMARY.md has no link to {unlisted:?}");
}
