//! HTTP/1 by hand, so that a test sees and sends exact bytes.

use std::io::{self, BufRead, BufReader, Read, Write};

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Wire(pub BufReader<Box<dyn Stream>>);

/// A request or a response.
#[derive(Debug, Clone, Default)]
pub struct Message {
    /// Its lines, without their ends.
    pub head: Vec<String>,
    pub body: Vec<u8>,
}

impl Message {
    /// A word of the first line.
    pub fn word(&self, at: usize) -> &str {
        self.head[0].split(' ').nth(at).unwrap_or_default()
    }

    pub fn status(&self) -> u16 {
        self.word(1).parse().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.head[1..].iter().filter_map(|line| line.split_once(':'));
        fields.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The status, and the gate's reason if it refused: `200` or `403 robots_disallow`.
    pub fn outcome(&self) -> String {
        format!("{} {}", self.status(), self.header("crawlgate-refusal").unwrap_or_default())
            .trim()
            .into()
    }
}

impl Wire {
    pub fn new(stream: impl Stream + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    /// The peer may have hung up, which the next read shows.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        _ = self.0.get_mut().write_all(bytes.as_ref()).and_then(|()| self.0.get_mut().flush());
        self
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end().into()),
        }
    }

    pub fn read_head(&mut self) -> io::Result<Message> {
        let lines = std::iter::repeat_with(|| self.line())
            .take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        Ok(Message { head: lines.collect::<Result<_, _>>()?, body: Vec::new() })
    }

    pub fn read_exactly(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    pub fn read(&mut self) -> io::Result<Message> {
        let mut message = self.read_head()?;
        let is_response = message.word(0).starts_with("HTTP/");
        if is_response && matches!(message.status(), 100..200 | 204 | 304) {
            return Ok(message);
        }
        if message.header("transfer-encoding").is_some() {
            while let length @ 1.. =
                usize::from_str_radix(&self.line()?, 16).map_err(io::Error::other)?
            {
                message.body.extend(self.read_exactly(length)?);
                self.line()?;
            }
            self.read_head()?;
        } else if let Some(length) = message.header("content-length") {
            message.body = self.read_exactly(length.parse().map_err(io::Error::other)?)?;
        } else if is_response {
            self.0.read_to_end(&mut message.body)?;
        }
        Ok(message)
    }

    pub fn ask(&mut self, request: impl AsRef<[u8]>) -> Message {
        self.send(request).read().unwrap()
    }

    /// Waits for the peer to hang up, and says whether it did so with nothing more to say.
    pub fn is_closed(&mut self) -> bool {
        self.0
            .fill_buf()
            .map_or_else(|error| error.kind() != io::ErrorKind::WouldBlock, <[u8]>::is_empty)
    }
}
