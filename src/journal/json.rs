//! Writes a record's fields. serde would escape each key again, and format each time from
//! scratch, for every request.

use std::borrow::Cow;
use std::cell::RefCell;

use super::{Decision, Id, Time};
use crate::refusal::Reason;
use crate::scan::any_byte;

pub trait Field {
    /// Whether it does not apply, and is left out.
    fn is_absent(&self) -> bool {
        false
    }

    fn write(&self, out: &mut Vec<u8>);
}

#[inline]
fn quoted(plain: &[u8], out: &mut Vec<u8>) {
    out.reserve(plain.len() + 2);
    out.push(b'"');
    out.extend_from_slice(plain);
    out.push(b'"');
}

impl Field for Cow<'_, str> {
    fn is_absent(&self) -> bool {
        self.is_empty()
    }

    fn write(&self, out: &mut Vec<u8>) {
        if any_byte(self.as_bytes(), |byte| (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
            serde_json::to_writer(out, self).expect("a Vec takes any write");
        } else {
            quoted(self.as_bytes(), out);
        }
    }
}

impl<T: Field> Field for Option<T> {
    fn is_absent(&self) -> bool {
        self.is_none()
    }

    fn write(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|value| value.write(out));
    }
}

impl<T: Field> Field for Vec<T> {
    fn is_absent(&self) -> bool {
        self.is_empty()
    }

    fn write(&self, out: &mut Vec<u8>) {
        for (at, value) in self.iter().enumerate() {
            out.push(if at == 0 { b'[' } else { b',' });
            value.write(out);
        }
        out.push(b']');
    }
}

macro_rules! fields {
    ($($($type:ty),+ => |$value:ident, $out:ident| $write:expr;)*) => {$($(
        impl Field for $type {
            fn write(&self, $out: &mut Vec<u8>) {
                let $value = *self;
                $write
            }
        }
    )+)*};
}

fields! {
    u16, u32, u64 => |number, out| out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    Decision, Reason => |word, out| quoted(word.name().as_bytes(), out);
    Id => |id, out| quoted(&id.digits(), out);
    Time => |time, out| write_time(time, out);
}

fn write_time(time: Time, out: &mut Vec<u8>) {
    thread_local!(static LAST_SECOND: RefCell<(i64, String)> = const { RefCell::new((i64::MIN, String::new())) });
    LAST_SECOND.with_borrow_mut(|(second, text)| {
        if *second != time.0.as_second() {
            (*second, *text) = (time.0.as_second(), time.text());
        }
        quoted(text.as_bytes(), out);
    });
    // The six digits before `Z"`.
    let micros = time.0.subsec_microsecond() as u32;
    if let Some([digits @ .., _, _]) = out.last_chunk_mut::<8>() {
        *digits = [100_000, 10_000, 1000, 100, 10, 1].map(|unit| b'0' + (micros / unit % 10) as u8);
    }
}
