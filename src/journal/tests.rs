use std::io::Write;
use std::path::Path;

use super::files::{Segment, Stream};
use super::retention::Kept;
use super::*;

const KEEP: Retention =
    Retention { max_age: std::time::Duration::from_hours(240), max_size: 1 << 30 };

fn start(folder: &Path) -> std::sync::Arc<Journal> {
    Journal::start(folder.into(), KEEP, false).unwrap()
}

fn append(buffer: &JournalBuffer, number: usize, decision: Decision) -> Record<'static> {
    let mut record =
        Record { url: format!("http://a.test/{number}").into(), decision, ..Record::default() };
    buffer.append(&mut record);
    record
}

fn numbers(reader: &mut Reader) -> Vec<usize> {
    let mut found = Vec::new();
    let note = |record: &Record, _: &[u8]| {
        found.push(record.url.rsplit('/').next().unwrap().parse().unwrap());
        Ok(())
    };
    reader.read(note).unwrap();
    found
}

fn all(folder: &Path, filter: Filter) -> Vec<usize> {
    numbers(&mut Reader::new([folder], filter))
}

#[test]
fn buffers_and_streams_are_read_as_one_in_order_of_time() {
    let folder = tempfile::tempdir().unwrap();
    let journal = start(folder.path());
    let buffers = [journal.buffer(), journal.buffer()];
    let decision = |number| if number % 7 == 0 { Decision::Deny } else { Decision::Allow };
    let records: Vec<_> = (0..9000).map(|it| append(&buffers[it % 2], it, decision(it))).collect();
    journal.flush().unwrap();

    let read = all(folder.path(), Filter::default());
    assert_eq!(read.len(), 9000);
    assert!(read.is_sorted_by_key(|&number| records[number].time));
    assert_eq!(all(folder.path(), Filter { denied: true, ..Filter::default() }).len(), 1286);
    let span = records[6000].time..=records[6100].time;
    let filter =
        Filter { since: Some(span.start().0), until: Some(span.end().0), ..Filter::default() };
    let expected = records.iter().filter(|it| span.contains(&it.time)).count();
    assert_eq!(all(folder.path(), filter).len(), expected);
}

#[test]
fn a_torn_line_harms_nothing_and_a_follower_carries_on_into_the_next_file() {
    let folder = tempfile::tempdir().unwrap();
    let mut follower = Reader::new([folder.path()], Filter::default());
    let journal = start(folder.path());
    let buffer = journal.buffer();
    for number in 0..2 {
        append(&buffer, number, Decision::Allow);
        journal.flush().unwrap();
        assert_eq!(numbers(&mut follower), [number]);
    }
    let path = &Segment::list(folder.path()).unwrap()[0].path;
    let mut file = std::fs::OpenOptions::new().append(true).open(path).unwrap();
    file.write_all(br#"{"time":"20"#).unwrap();

    let restarted = start(folder.path());
    append(&restarted.buffer(), 2, Decision::Allow);
    restarted.flush().unwrap();
    assert_eq!(numbers(&mut follower), [2]);
    assert_eq!(all(folder.path(), Filter::default()), [0, 1, 2]);
}

#[test]
fn records_wait_while_the_journal_cannot_be_written() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("journal");
    let journal = start(&folder);
    let buffer = journal.buffer();
    std::fs::remove_dir(&folder).unwrap();
    std::fs::write(&folder, "in the way").unwrap();
    let mut count = 0;
    while !buffer.is_full() {
        let url = format!("/{}/{count}", "a".repeat(1 << 20)).into();
        buffer.append(&mut Record { url, ..Record::default() });
        assert!(journal.flush().is_err());
        count += 1;
    }
    std::fs::remove_file(&folder).unwrap();
    journal.flush().unwrap();
    assert!(!buffer.is_full());
    assert_eq!(all(&folder, Filter::default()), (0..count).collect::<Vec<_>>());
}

#[test]
fn times_as_people_type_them() {
    let now = "2027-01-10T15:00+01:00[Europe/Berlin]".parse().unwrap();
    for (typed, meant) in [
        ("2h", "2027-01-10T12:00Z"),
        ("3 days ago", "2027-01-07T14:00Z"),
        ("Yesterday", "2027-01-08T23:00Z"),
        ("14:30", "2027-01-10T13:30Z"),
        ("2027-01-02", "2027-01-01T23:00Z"),
        ("2027-01-02 08:00", "2027-01-02T07:00Z"),
        ("2027-01-02T08:00:00-05:00", "2027-01-02T13:00Z"),
    ] {
        assert_eq!(parse_time(typed, &now), Ok(meant.parse().unwrap()), "{typed}");
    }
    assert!(parse_time("01/02/2027", &now).is_err() && parse_time("12", &now).is_err());
}

#[test]
fn sealing_changes_nothing_that_a_reader_or_a_follower_sees() {
    let folder = tempfile::tempdir().unwrap();
    let journal = start(folder.path());
    journal.set_retention(Retention { max_size: 1 << 20, ..KEEP });
    let buffer = journal.buffer();
    let mut follower = Reader::new([folder.path()], Filter::default());
    let mut followed = Vec::new();
    for batch in 0..20 {
        (0..500).for_each(|number| drop(append(&buffer, batch * 500 + number, Decision::Deny)));
        journal.flush().unwrap();
        journal.tidy(|| false).unwrap();
        if batch % 7 == 0 {
            followed.extend(numbers(&mut follower));
        }
    }
    followed.extend(numbers(&mut follower));
    let segments = Segment::list(folder.path()).unwrap();
    assert!(segments.iter().filter(|it| it.last.is_some()).count() > 3);
    assert_eq!(followed, (0..10_000).collect::<Vec<_>>());
    assert_eq!(all(folder.path(), Filter::default()), followed);

    let mut filter = Filter::default();
    let mut paged = Vec::new();
    loop {
        let page = latest_refusals(folder.path(), &filter, 3000).unwrap();
        paged.extend(page.lines.iter().map(|it| Record::parse(it).unwrap().url.into_owned()));
        let Some(next) = page.next else { break };
        filter.until = Some(next);
    }
    assert!(paged.into_iter().eq((0..10_000).rev().map(|it| format!("http://a.test/{it}"))));

    std::fs::write(&segments[1].path, "not zstd").unwrap();
    let mut reader = Reader::new([folder.path()], Filter::default());
    assert_eq!((numbers(&mut reader).last(), reader.damaged), (Some(&9999), 1));
}

#[test]
fn old_files_go_and_allowed_traffic_never_pushes_a_refusal_out() {
    let day = |number: i64| jiff::Timestamp::from_second(number * 86_400).unwrap();
    let file = |(number, stream, bytes): (i64, _, _)| Kept {
        segment: Segment::new("/".as_ref(), stream, day(number), Some(day(number))),
        bytes,
        is_busy: number == 20,
    };
    let files = [
        (1, Stream::Refused, 1),
        (12, Stream::Refused, 40),
        (13, Stream::Allowed, 1),
        (14, Stream::Allowed, 30),
        (20, Stream::Allowed, 90),
    ]
    .map(file);
    let retention = Retention { max_size: 100, ..KEEP };
    let deleted = retention.past_limits(&files, day(20));
    let deleted: Vec<_> = deleted.iter().map(|(it, limit)| (it.segment.first, *limit)).collect();
    let expected = [(1, "journal.max_age"), (14, "journal.max_size"), (13, "journal.max_size")];
    assert_eq!(deleted, expected.map(|(number, limit)| (day(number), limit)));
}

#[test]
fn an_index_gives_the_same_rollups_as_its_file_and_a_damaged_one_is_passed_over() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("journal");
    std::fs::create_dir(&folder).unwrap();
    let at = |number: i64| {
        Time(jiff::Timestamp::now() - std::time::Duration::from_mins(600 - number as u64))
    };
    let hosts = ["a.test", "www.a.test", "x.a.test", "data.test"];
    let mut text = Vec::new();
    for number in 0..500 {
        let url = format!("http://{}/{number}", hosts[number as usize % 4]).into();
        Record {
            time: at(number),
            sent_at: Some(at(number)),
            url,
            bytes: Some(7),
            ..Record::default()
        }
        .write_line(&mut text);
    }
    let first = files::time_of(&text).unwrap();
    std::fs::write(Segment::new(&folder, Stream::Allowed, first, None).path, text).unwrap();
    let whole_hour = jiff::Timestamp::from_second(at(300).0.as_second() / 3600 * 3600).ok();
    let asked = [Some("a.test"), Some("test"), None]
        .map(|it| [None, whole_hour, Some(at(300).0)].map(|since| (it, since)));
    let read = |(domain, since): (Option<&str>, _)| {
        let (mut bytes, mut times) = (0, Vec::new());
        let add = |it: &Rollup| {
            bytes += it.sums.site_bytes;
            times.extend(it.times_sent().filter(|_| domain.is_some()));
        };
        read_rollups(&folder, domain, since, add).unwrap();
        times.sort();
        (bytes, times)
    };
    let read_all = || asked.map(|it| it.map(read));
    let expected = read_all();
    assert_eq!((expected[0][0].0, expected[0][0].1.len()), (375 * 7, 375));

    start(&folder).tidy(|| false).unwrap();
    assert!(write_indexes(&folder, || true).unwrap());
    assert_eq!(read_all(), expected);
    let sealed = &Segment::list(&folder).unwrap()[0];
    let (file, index) =
        (std::fs::read(&sealed.path).unwrap(), std::fs::read(sealed.index_path()).unwrap());
    std::fs::write(&sealed.path, "").unwrap();
    assert_eq!(read(asked[0][1]), expected[0][1], "the file itself is not read");
    std::fs::write(&sealed.path, file).unwrap();
    std::fs::write(sealed.index_path(), &index[..index.len() - 9]).unwrap();
    assert_eq!(read_all(), expected);
}
