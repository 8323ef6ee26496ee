use std::io::Write;
use std::path::Path;

use super::files::Segment;
use super::*;

fn append(lane: &Lane, number: usize, decision: Decision) -> Record<'static> {
    let mut record =
        Record { url: format!("http://a.test/{number}").into(), decision, ..Record::default() };
    lane.append(&mut record);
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
    numbers(&mut Reader::new(folder, filter))
}

#[test]
fn lanes_and_streams_are_read_as_one_in_order_of_time() {
    let folder = tempfile::tempdir().unwrap();
    let journal = Journal::start(folder.path().into()).unwrap();
    let lanes = [journal.lane(), journal.lane()];
    let decision = |number| if number % 7 == 0 { Decision::Deny } else { Decision::Allow };
    let records: Vec<_> = (0..9000).map(|it| append(&lanes[it % 2], it, decision(it))).collect();
    journal.flush().unwrap();

    let read = all(folder.path(), Filter::default());
    assert_eq!(read.len(), 9000);
    assert!(read.is_sorted_by_key(|&number| records[number].time));
    assert_eq!(all(folder.path(), Filter { denied: true, ..Filter::default() }).len(), 1286);
    let (since, until) = (records[6000].time, records[6100].time);
    let between = all(
        folder.path(),
        Filter { since: Some(since.0), until: Some(until.0), ..Filter::default() },
    );
    assert_eq!(
        between.len(),
        records.iter().filter(|it| (since..=until).contains(&it.time)).count()
    );
}

#[test]
fn a_torn_line_harms_nothing_and_a_follower_carries_on_into_the_next_file() {
    let folder = tempfile::tempdir().unwrap();
    let mut follower = Reader::new(folder.path(), Filter::default());
    let journal = Journal::start(folder.path().into()).unwrap();
    let lane = journal.lane();
    for number in 0..2 {
        append(&lane, number, Decision::Allow);
        journal.flush().unwrap();
        assert_eq!(numbers(&mut follower), [number]);
    }
    let path = &Segment::list(folder.path()).unwrap()[0].path;
    std::fs::OpenOptions::new()
        .append(true)
        .open(path)
        .unwrap()
        .write_all(br#"{"time":"20"#)
        .unwrap();

    let restarted = Journal::start(folder.path().into()).unwrap();
    append(&restarted.lane(), 2, Decision::Allow);
    restarted.flush().unwrap();
    assert_eq!(numbers(&mut follower), [2]);
    assert_eq!(all(folder.path(), Filter::default()), [0, 1, 2]);
}

#[test]
fn records_wait_while_the_journal_cannot_be_written() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("journal");
    let journal = Journal::start(folder.clone()).unwrap();
    let lane = journal.lane();
    std::fs::remove_dir(&folder).unwrap();
    std::fs::write(&folder, "in the way").unwrap();
    let mut count = 0;
    while !lane.is_full() {
        lane.append(&mut Record {
            url: format!("/{}/{count}", "a".repeat(1 << 20)).into(),
            ..Record::default()
        });
        assert!(journal.flush().is_err());
        count += 1;
    }
    std::fs::remove_file(&folder).unwrap();
    journal.flush().unwrap();
    assert!(!lane.is_full());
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
