//! What a person waits for at the command line.

#[path = "../tests/support/mod.rs"]
mod support;

use std::fs::File;
use std::process::Stdio;

use support::{Home, Site, cpu_time, gzip, memory_kib, ok, timed};

const SITEMAPS: usize = 20;
const PER_SITEMAP: usize = 50_000;

fn path(number: usize) -> String {
    format!(
        "/section-{}/products/item-{}?colour={}",
        number % 200,
        number.wrapping_mul(2_654_435_761) % 999_999_937,
        number % 7
    )
}

fn main() {
    let home = Home::new("");
    for what in ["run -- true, making a CA and starting a gate", "run -- true, with a gate running"]
    {
        timed(what, 0, home.command(&["run", "--", "true"]).stderr(Stdio::null()));
    }

    let rules: String =
        (0..100).map(|number| format!("Disallow: /section-{number}/*colour=3\n")).collect();
    let maps: String = (0..SITEMAPS).map(|number| format!("Sitemap: /{number}.xml.gz\n")).collect();
    let robots = format!("User-agent: *\n{rules}{maps}");
    home.write("robots.txt", &robots);
    let site = Site::answering("http", move |seen| {
        let Ok(file) = seen.path()[1..].trim_end_matches(".xml.gz").parse::<usize>() else {
            return ok(&robots);
        };
        let host = seen.request.header("host").unwrap();
        let entry = |number| {
            format!(
                "<url><loc>http://{host}{}</loc><lastmod>2027-01-02</lastmod></url>\n",
                path(number)
            )
        };
        let entries: String = (file * PER_SITEMAP..(file + 1) * PER_SITEMAP).map(entry).collect();
        ok(gzip(format!("<urlset>{entries}</urlset>")))
    });
    home.write(
        "urls",
        (0..SITEMAPS * PER_SITEMAP)
            .map(|number| site.url(&path(number)) + "\n")
            .collect::<String>(),
    );

    let gate = home.gate_process().unwrap() as u32;
    for args in [
        &["sitemap", &site.url("")][..],
        &["check", "--json", "-"],
        &["check", "--json", "--robots", "robots.txt", "-"],
    ] {
        let before = cpu_time(gate);
        timed(
            &format!("{} on a million URLs", args.join(" ")),
            // `check` says by its exit code that some were denied.
            i32::from(args[0] == "check"),
            home.command(args).stdin(File::open(home.path("urls")).unwrap()),
        );
        println!(
            "{:20} and the gate: {:.2?} of CPU, {} MiB at its peak",
            "",
            cpu_time(gate) - before,
            memory_kib(gate, "VmHWM") >> 10
        );
    }
}
